// Chooses the ticks of a chart's axis. A tick has a position `at` and a `label`.
// A tick on a time axis may also have a `context`, which is its date or its year. Times are UTC.
const Ticks = (() => {
  const SECOND = 1000, MINUTE = 60 * SECOND, HOUR = 60 * MINUTE, DAY = 24 * HOUR, MONTH = 30.44 * DAY;
  const FIRST_MONDAY = 4 * DAY;
  const TIME_STEPS = [
    ...[SECOND, MINUTE].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((count) => count * unit)),
    ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
    ...[1, 2, 3, 7, 14].map((count) => count * DAY),
  ];
  const MONTH_NAMES = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");

  // Returns the smallest of 1, 2, 5, 10, 20, 50 and so on, at any power of ten, that is at least `least`.
  function roundStep(least) {
    const power = 10 ** Math.floor(Math.log10(least));
    return power * [1, 2, 5, 10].find((factor) => factor * power >= least * (1 - 1e-9));
  }

  // Returns the multiples of `step` from `low` to `high`, both included.
  function multiples(low, high, step) {
    const first = Math.ceil(low / step - 1e-9), last = Math.floor(high / step + 1e-9);
    return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step + 0);
  }

  // Labels have just enough digits to tell neighbours apart, as in 0.85, 1,500, 20K and 2E-7.
  function numbers(low, high, least, kind) {
    const step = roundStep(kind === "count" ? Math.max(least, 1) : least), largest = Math.max(-low, high);
    const decimals = Math.max(0, -Math.floor(Math.log10(step * (kind === "share" ? 100 : 1)) + 1e-9));
    let options = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
    if (decimals > 10 || largest < 1e-4 || largest >= 1e15) options = { notation: "scientific", maximumSignificantDigits: 12 };
    else if (step >= 1000) options = { notation: "compact", maximumSignificantDigits: 12 };
    const { format } = new Intl.NumberFormat("en", { ...options, style: kind === "share" ? "percent" : "decimal" });
    return multiples(low, high, step).map((at) => ({ at, label: at || kind === "share" ? format(at) : "0" }));
  }

  // Returns the starts of every `step`th month, counted from a January.
  function months(low, high, step) {
    const [first, last] = [low, high].map((time) => 12 * new Date(time).getUTCFullYear() + new Date(time).getUTCMonth());
    const starts = multiples(first, last, step).map((month) => Date.UTC(2000, month - 12 * 2000));
    return starts.filter((at) => at >= low);
  }

  function times(low, high, least) {
    const step = TIME_STEPS.find((each) => each >= least);
    const monthStep = [1, 2, 3, 6].find((count) => count * MONTH >= least) ?? 12 * roundStep(Math.max(least / (12 * MONTH), 1));
    const shift = step >= 7 * DAY ? FIRST_MONDAY : 0;
    const positions = step ? multiples(low - shift, high - shift, step).map((at) => at + shift) : months(low, high, monthStep);
    const ticks = positions.map((at) => {
      const date = new Date(at), [day, clock] = date.toISOString().split("T");
      const year = String(date.getUTCFullYear()), month = MONTH_NAMES[date.getUTCMonth()];
      if (step < DAY) return { at, label: clock.slice(0, step < MINUTE ? 8 : 5), context: day };
      if (step) return { at, label: `${month} ${date.getUTCDate()}`, context: year };
      return monthStep < 12 ? { at, label: month, context: year } : { at, label: year };
    });
    // A date or a year is written only where it changes.
    return ticks.map((tick, index) => (tick.context === ticks[index - 1]?.context ? { ...tick, context: undefined } : tick));
  }

  // Returns the ticks of an axis that is `pixels` long. Numbers and times are at least `gap` pixels apart.
  function of({ range: [low, high], kind, names }, pixels, gap) {
    if (kind === "names") return names.map((label, at) => ({ at, label }));
    const least = ((high - low) * gap) / Math.max(pixels, gap);
    if (kind === "time" || kind === "day") return times(low, high, kind === "day" ? Math.max(least, DAY) : least);
    return numbers(low, high, least, kind);
  }

  return { of };
})();
