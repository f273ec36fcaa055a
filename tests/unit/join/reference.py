"""The join rules as plain dictionaries, one event at a time, for events that all arrive within `grace`."""

from collections import defaultdict


class Reference:
    def __init__(self, wait):
        self._wait = wait
        self.predictions = {}  # by (version, id)
        self._outcomes = defaultdict(list)  # by id, in the order read, each with whether it was an event of its own
        self._seen = set()

    def predict(self, event):
        """Returns the event's status."""
        carried = {name: event[name] for name in ("label", "rating", "revenue") if name in event}
        if carried:
            self._add(carried | {"id": event["id"], "ts": event.get("outcome_ts", event["ts"])}, own=False)
        key = event["version"], str(event["id"])
        if key in self.predictions:
            return "duplicate"
        self.predictions[key] = event
        return "accepted"

    def observe(self, event):
        if not self._add(event, own=True):
            return "duplicate"
        times = [found["ts"] for (_, of), found in self.predictions.items() if of == str(event["id"])]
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
        scored = {of for _, of in self.predictions}
        return sum(own for of, outcomes in self._outcomes.items() if of not in scored for _, own in outcomes)

    def joined(self):
        """Each prediction with the label, `rating` (the last) and `revenue` (the sum) that stand, where any does."""
        for (_, of), prediction in self.predictions.items():
            standing = {}
            for outcome, _ in sorted(self._outcomes[of], key=lambda entry: entry[0]["ts"]):
                if outcome["ts"] > prediction["ts"] + self._wait:
                    break
                if outcome.get("retract"):
                    standing = {}
                standing |= {name: outcome[name] for name in ("label", "rating") if outcome.get(name) is not None}
                if "revenue" in outcome:
                    standing["revenue"] = standing.get("revenue", 0) + outcome["revenue"]
            yield prediction, standing
