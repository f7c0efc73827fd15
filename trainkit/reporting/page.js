// Draws the figures of plots.py, in the page's own colours.
const figures = JSON.parse(document.getElementById("figures").textContent);
const options = {
  responsive: true,
  displaylogo: false,
  // Listed, because the default set can send a plot to Plotly's servers.
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
};

async function draw() {
  const style = getComputedStyle(document.body);
  const [text, muted, card, rule] = ["text", "muted", "card", "rule"].map((name) => style.getPropertyValue(`--${name}`));
  for (const { key, data, layout } of figures) {
    const colours = {
      font: { family: style.fontFamily, size: 11, color: muted },
      hoverlabel: { bgcolor: card, bordercolor: rule, font: { color: text }, namelength: -1 },
      modebar: { bgcolor: card, color: muted, activecolor: text },
    };
    await Plotly.react(`plot-${key}`, data, { ...layout, ...colours }, options);
  }
  document.body.dataset.drawn = "yes";
}

draw();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
