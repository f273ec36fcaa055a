"""A/B tests and shadow deployments, with verdicts that stay valid however often they are read.

An experiment compares *arms* of one model's traffic: a *control*, and one or more *challengers*. In a *paired*
experiment, or shadow deployment, every version scores the same ids. A *unit* is whoever is assigned to an arm, such as
a user. A *case* is a row that a metric counts: for recall, a prediction whose label is positive.

Events pass through these modules:

    assignment      tags each prediction with its arm, before the join
    aggregator      turns the join's row changes into cell deltas
    pairs           counts the cells that compare versions on the same ids
    cells           lays out those cells
    covariate_sums  lays out and reads the cells of the covariates
    buckets         keeps them by time

At each check, `Experiment` runs one interim analysis of all mature data:

    completeness    says up to when every arm's labels are complete
    allocation      splits time into strata in which the arms' shares were steady
    sample_ratio    tests those shares against the planned split
    estimates       estimates one metric in one arm
    contrast        finds the difference between two arms, and its variance
    covariates      removes the part of that variance that a covariate explains
    analysis        tests the differences sequentially, and decides the verdict

`results`, `templates`, `daily` and `diagnostics` describe an analysis for the report. The manual has the formulas.
"""
