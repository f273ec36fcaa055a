// Grafana's own code, for the Python tests. Each line of input is [function, ...arguments], and gets a line in reply.
const readline = require("node:readline");
const { JSDOM } = require("jsdom");

// The library expects a browser, and only standard output may carry replies.
const { window } = new JSDOM("");
for (const name of ["window", "document", "navigator", "localStorage", "Element", "HTMLElement"]) {
  Object.defineProperty(globalThis, name, { value: name === "localStorage" ? {} : window[name], configurable: true });
}
console.log = console.info = console.error;

const grafana = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

const transformers = new Map(Object.values(grafana.standardTransformers).map((each) => [each.id, each]));
grafana.standardTransformersRegistry.setInit(() =>
  [...transformers.values()].map((each) => ({ id: each.id, name: each.name, transformation: async () => each })),
);
const theme = grafana.createTheme();

// Grafana's application registers the field options. These are the standard ones, and a panel's custom ones.
function fieldOptions({ overrides }) {
  const standard = ["unit", "decimals", "min", "max", "noValue", "mappings", "thresholds", "color", "links"];
  const custom = overrides.flatMap((each) => each.properties.map(({ id }) => id)).filter((id) => /^custom\./.test(id));
  return new grafana.FieldConfigOptionsRegistry(() =>
    [...new Set([...standard, ...custom])].map((id) => ({
      id,
      name: id,
      path: id.replace(/^custom\./, ""),
      isCustom: !standard.includes(id),
      process: (value) => value,
      shouldApply: (field) => field.type !== "time",
    })),
  );
}

// JSON has no infinity, so Grafana writes the lowest threshold as null and turns it back on loading.
function loaded(fieldConfig) {
  const lowest = (key, value) => (key === "steps" ? [{ ...value[0], value: -Infinity }, ...value.slice(1)] : value);
  return JSON.parse(JSON.stringify(fieldConfig), lowest);
}

function shown(field, frame, frames) {
  const displayed = field.values.map((value) => field.display(value));
  return {
    name: grafana.getFieldDisplayName(field, frame, frames),
    type: field.type,
    config: field.config,
    values: field.values.map((value) => value ?? null),
    texts: displayed.map(grafana.formattedValueToString),
    colours: displayed.map(({ color }) => color?.toLowerCase() ?? null),
  };
}

const functions = {
  colour: (name) => theme.visualization.getColorByName(name).toLowerCase(),
  escape: (texts) => texts.map(grafana.escapeRegex),
  legend: grafana.renderLegendFormat,
  extract: (regex, texts) => texts.flatMap((text) => grafana.stringToJsRegex(regex).exec(text)?.[1] ?? []),

  // The frames that the panel is handed, after its transformations and its field options.
  async prepare(panel, replies) {
    const steps = panel.transformations ?? [];
    for (const { id } of steps.filter(({ id }) => !transformers.has(id))) {
      throw new Error(`Grafana would silently skip the transformation ${id}`);
    }
    const data = await lastValueFrom(grafana.transformDataFrame(steps, replies.map(grafana.createDataFrame)));
    const frames = grafana.applyFieldOverrides({
      data,
      theme,
      fieldConfig: loaded(panel.fieldConfig),
      fieldConfigRegistry: fieldOptions(panel.fieldConfig),
      replaceVariables: (text) => text,
    });
    return frames.map((frame) => frame.fields.map((field) => shown(field, frame, frames)));
  },
};

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [name, ...given] = JSON.parse(line);
    let reply;
    try {
      reply = { result: await functions[name](...given) };
    } catch (error) {
      reply = { error: error.stack };
    }
    process.stdout.write(JSON.stringify(reply) + "\n");
  }
  process.exit();
})();
