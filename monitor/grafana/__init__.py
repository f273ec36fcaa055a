"""An existing Grafana: installing the dashboards there, and marking alerts and versions on them."""
