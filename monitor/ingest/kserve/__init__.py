"""Reads the events of KServe's inference logger, for `format: kserve`.

The logger sends a call's request and its response as two messages, called *halves*.

- `events` unwraps one message, and `bodies` splits its body into rows.
- `pairing` joins the two halves before the decoder, and `halves` keeps the ones that still wait. For files,
  `sorted_pairing` first sorts the halves by time.
- `adapter` turns a paired call into predictions.
"""
