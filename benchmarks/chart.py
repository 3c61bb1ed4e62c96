"""Draws step times as a bar chart. Needs matplotlib."""

import matplotlib.pyplot as plt

COLORS = {"rec_sharded": "#7b2ff7", "Floor": "#d5d5d5"}


def draw(results: dict[str, dict[str, float]], path: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, panels = plt.subplots(1, len(results), figsize=(9, 2.2), sharey=True, squeeze=False, layout="constrained")
    for panel, (workload, times) in zip(panels[0], results.items(), strict=True):
        # The slowest contender would flatten the rest, so its bar is cut. Its label gives the true time.
        longest = 1.45 * sorted(times.values())[-2]
        lengths = [min(milliseconds, longest) for milliseconds in times.values()]
        bars = panel.barh(list(times), lengths, color=[COLORS.get(name, "#8a94a6") for name in times])
        panel.bar_label(bars, [f"{ms:.0f}{' (bar cut)' if ms > longest else ''}" for ms in times.values()], padding=3)
        panel.set(title=workload, xlim=(0, 1.5 * longest), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0][0].invert_yaxis()
    figure.supxlabel("Milliseconds a training step (shorter is faster)", fontsize=9)
    figure.savefig(path, metadata={"Date": None})
