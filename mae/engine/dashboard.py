"""A W&B workspace laid out for these runs."""

from typing import Any

import wandb

from mae.errors import RunError, UserError, require

# Section, then each plot's title and metrics.
PLOTS = {
    "Learning": {
        "Training loss": ["train/loss"],
        "Held-out loss and its baseline": ["val/loss", "val/baseline_loss"],
        "Probe, beside a random encoder's": ["val/probe_top1", "val/probe_top1_random"],
        "Accuracy": ["val/top1", "val/top5", "val/attentive_top1", "val/knn_top1"],
        "Learning rate": ["train/lr"],
    },
    "Speed": {
        "Images a second": ["perf/images_per_s"],
        "Utilisation": ["perf/mfu"],
        "Share of time waiting for input": ["perf/data_wait"],
        "Peak memory, GB": ["perf/memory_gb"],
    },
    "Health": {
        "Gradient norm": ["train/grad_norm"],
        "Skipped steps": ["train/skipped_steps"],
        "Replaced samples": ["data/replaced"],
    },
}


def build_workspace(project: str, entity: str) -> Any:
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports import v2 as panels
    except ImportError:
        raise UserError("The dashboard needs wandb-workspaces: pip install wandb-workspaces.") from None

    sections: dict[str, list[Any]] = {
        section: [panels.LinePlot(title=title, x="step", y=list(metrics)) for title, metrics in plots.items()]
        for section, plots in PLOTS.items()
    }
    sections["Pictures"] = [panels.MediaBrowser(media_keys=["pictures/reconstruction"])]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="mae",
        sections=[workspaces.Section(name=name, panels=members, is_open=True) for name, members in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
    )


def create_dashboard(project: str, entity: str | None) -> str:
    """Save the workspace in W&B, and return its URL."""
    try:
        require(wandb.login(prompt=False), "The dashboard needs W&B online, with a key. Run `wandb login`.")
        return build_workspace(project, entity or str(wandb.Api().default_entity)).save().url
    except wandb.Error as error:
        raise RunError(f"W&B did not take the dashboard: {error}") from None
