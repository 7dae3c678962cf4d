"""The plot in docs/performance.md."""


def draw(cold, warm, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = {"Warm: speed over JAX's persistent cache": warm, "Cold: speed over the faster thread pool": cold}
    for axes, (title, ratios) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        names = ["mean of the first six" if "mean" in name else name for name in ratios]
        colours = ["#1b4f72" if "mean" in name else "#5499c7" for name in ratios]
        bars = axes.barh(names, list(ratios.values()), color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=4, bbox={"color": "white", "pad": 1})
        axes.axvline(1, color="#555555", linewidth=1, linestyle="--", zorder=0)
        axes.set(title=title, xlabel="times as fast (dashed: the peer)", ylim=(len(names) - 0.4, -0.6))
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
