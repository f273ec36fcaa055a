"""Implements the join rules with plain dictionaries, one event at a time, for events that arrive within `grace`."""

from collections import defaultdict


class Reference:
    def __init__(self, wait):
        self._wait = wait
        self.predictions = {}  # by (version, id)
        self._outcomes = defaultdict(list)  # by id, in the order read, each with whether it was an event of its own
        self._seen = set()

    def predict(self, event):
        """Returns the event's status."""
        inline = {name: event[name] for name in ("label", "rating", "revenue") if name in event}
        if inline:
            self._add(inline | {"id": event["id"], "ts": event.get("outcome_ts", event["ts"])}, own=False)
        key = event["version"], str(event["id"])
        if key in self.predictions:
            return "duplicate"
        self.predictions[key] = event
        return "accepted"

    def observe(self, event):
        if not self._add(event, own=True):
            return "duplicate"
        times = [scored["ts"] for (_, key), scored in self.predictions.items() if key == str(event["id"])]
        return "late" if times and event["ts"] > max(times) + self._wait else "accepted"

    def _add(self, event, own):
        content = frozenset((name, value) for name, value in event.items() if name != "id" and value is not None)
        identity = str(event["id"]), event.get("event_id", content)
        if identity in self._seen:
            return False
        self._seen.add(identity)
        self._outcomes[str(event["id"])].append((event, own))
        return True

    @property
    def waiting(self):
        scored = {key for _, key in self.predictions}
        return sum(own for key, outcomes in self._outcomes.items() if key not in scored for _, own in outcomes)

    def joined(self):
        """Yields each prediction with the label, `rating` (the last) and `revenue` (the sum) that are in effect."""
        for (_, key), prediction in self.predictions.items():
            effective = {}
            for outcome, _ in sorted(self._outcomes[key], key=lambda entry: entry[0]["ts"]):
                if outcome["ts"] > prediction["ts"] + self._wait:
                    break
                if outcome.get("retract"):
                    effective = {}
                effective |= {name: outcome[name] for name in ("label", "rating") if outcome.get(name) is not None}
                if "revenue" in outcome:
                    effective["revenue"] = effective.get("revenue", 0) + outcome["revenue"]
            yield prediction, effective
