"""Implements the rules of a join by unit with plain lists, for events that arrive within `grace`."""

OUTCOME_KEYS = ("label", "rating", "revenue")


class UnitReference:
    def __init__(self, wait, applies_to):
        self._wait, self._applies_to = wait, applies_to
        self.predictions = {}  # by (version, unit, id)
        self._outcomes = []  # in the order read. Only an inline outcome has an id
        self._seen = set()

    def predict(self, event):
        """Returns the event's status."""
        if inline := {name: event[name] for name in OUTCOME_KEYS if name in event}:
            self._add(inline | {"id": event["id"], "unit": event["unit"], "ts": event.get("outcome_ts", event["ts"])})
        key = event["version"], event["unit"], event["id"]
        if key in self.predictions:
            return "duplicate"
        self.predictions[key] = event
        return "accepted"

    def observe(self, event):
        is_new = self._add({name: value for name, value in event.items() if name != "id" and value is not None})
        return "accepted" if is_new else "duplicate"

    def _add(self, outcome):
        identity = outcome["unit"], outcome.get("event_id", frozenset(outcome.items()))
        if identity in self._seen:
            return False
        self._seen.add(identity)
        self._outcomes.append(outcome)
        return True

    def targets(self, outcome):
        """Returns the predictions that an outcome applies to."""
        in_time = [
            each
            for each in self.predictions.values()
            if each["unit"] == outcome["unit"] and outcome["ts"] <= each["ts"] + self._wait
        ]
        if "id" in outcome:
            return [each for each in in_time if each["id"] == outcome["id"]]
        before = [each for each in in_time if each["ts"] <= outcome["ts"]]
        if self._applies_to == "all":
            return before
        return [
            each
            for each in before
            if not any(other["version"] == each["version"] and other["ts"] > each["ts"] for other in before)
        ]

    @property
    def waiting(self):
        return sum("id" not in outcome and not self.targets(outcome) for outcome in self._outcomes)

    def joined(self):
        """Returns each prediction with the label, `rating`, `w` (each the last) and `revenue` (the sum) in effect."""
        effective = {id(prediction): {} for prediction in self.predictions.values()}
        for outcome in sorted(self._outcomes, key=lambda outcome: outcome["ts"]):
            for prediction in self.targets(outcome):
                own = effective[id(prediction)]
                if outcome.get("retract"):
                    own.clear()
                own |= {name: outcome[name] for name in ("label", "rating", "w") if name in outcome}
                if "revenue" in outcome:
                    own["revenue"] = own.get("revenue", 0) + outcome["revenue"]
        return [(prediction, effective[id(prediction)]) for prediction in self.predictions.values()]
