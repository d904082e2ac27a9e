"""`compare`: several objectives, trained from one start on the same pairs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset

from ..notices import notice
from ..recipes.recipe import Recipe
from ..reports import UNTRAINED, Report, Result, Scores, save_report, untrained
from ..spelling import require_known
from . import keys
from .arguments import Arguments, RecipeLike
from .entries import Variant, blaming, expand
from .held_out import PairsLike
from .inheritance import settings_of
from .memory import quick_collections
from .planning import PlannedRun, plan_runs, start_digest
from .quiet import each_notice_once
from .ready_recipe import write_recipe
from .running import carry_out, is_trained, start_scores
from .shared_data import SharedData


def compare(
    recipe: RecipeLike = None,
    objectives: Sequence[str | Mapping[str, Any]] | None = None,
    *,
    train_dataset: Dataset | None = None,
    held_out: PairsLike | None = None,
    **settings: Any,
) -> Report:
    """Train each of `objectives` and measure it on held-out pairs, as `trl-klsts compare` does.

    `recipe` is a YAML file or a mapping, and `settings` override it; `grid`, `seeds` and `baseline` are among them.
    `train_dataset` replaces the recipe's data. `held_out` is a data set or a file, or a mapping from names to those.
    """
    if train_dataset is not None and (rivals := [key for key in settings if key in keys.SOURCES - keys.SPLIT]):
        raise ValueError(f"`{rivals[0]}` has no effect beside `train_dataset`. Remove one.")
    overrides = settings if objectives is None else settings | {"objectives": objectives}
    return run_comparison(Arguments.of_call(recipe, overrides), train_dataset, held_out)


def run_comparison(arguments: Arguments, train_dataset: Dataset | None = None, held_out: Any = None) -> Report:
    with each_notice_once():
        asked, common = arguments.settings, _common_settings(arguments)
        seeds = _seeds(asked)
        variants = expand(asked.get("objectives"), asked.get("grid"), len(seeds))
        baseline = _baseline(asked.get("baseline"), variants)
        settings = settings_of(variants, common, arguments.explicit)
        _check_configs(variants, settings)
        start_id = start_digest(common)
        data = SharedData(common, train_dataset, asked.get("held_out") if held_out is None else held_out)
        runs = plan_runs(variants, settings, seeds, data, start_id)

        output_dir = Path(common["output_dir"])
        recipes = [write_recipe(planned.folder, planned.settings, arguments.request) for planned in runs]
        with quick_collections():
            start = start_scores(data, output_dir / UNTRAINED / start_id)
            _carry_out_all(runs, recipes, data, start)

        results = [planned.result for planned in runs[:: len(seeds)]]
        standing = _standing_baseline(baseline, results)
        if standing != baseline:
            data.note(f"The baseline {baseline} failed, so {standing} takes its place.")
        notes = [*data.notes, _summary(data, seeds)]
        report = Report.of([untrained(start, common["model_name_or_path"]), *results], data.labels, standing, notes)
        save_report(report, output_dir)
        return report


def _carry_out_all(runs: list[PlannedRun], recipes: list[Path], data: SharedData, start: dict[str, Scores]) -> None:
    for number, (planned, recipe) in enumerate(zip(runs, recipes, strict=True), 1):
        state = "is done already" if is_trained(planned, data) else "starts"
        notice(f"Run {number} of {len(runs)} {state}: {planned.result.name}, seed {planned.seed}.")
        try:
            run = carry_out(planned, data, start)
        except KeyboardInterrupt:
            notice(f"Interrupted in run {number} of {len(runs)}. Run the same comparison again to carry on.")
            raise
        run.recipe = str(recipe)
        planned.result.runs.append(run)
        if run.error is not None:
            notice(f"Run {number} failed: {run.error}")


def _summary(data: SharedData, seeds: list[int]) -> str:
    model, listed = data.settings["model_name_or_path"], ", ".join(map(str, seeds))
    return f"Each objective trained {model} on {len(data.train):,} pairs, with seed{'s' * (len(seeds) > 1)} {listed}."


def _common_settings(arguments: Arguments) -> dict[str, Any]:
    settings = {key: value for key, value in arguments.settings.items() if key not in keys.COMPARISON}
    if not settings.get("output_dir"):
        raise ValueError("Set `output_dir` to the folder for the runs and the report.")
    for key in (*arguments.launcher_options, *(key for key in ("deepspeed", "fsdp") if settings.get(key))):
        raise ValueError(f"A comparison trains in one process, so it cannot use `{key}`. Pass `--{key} null`.")
    if settings.get("resume_from_checkpoint"):
        raise ValueError("Remove `resume_from_checkpoint`: a comparison carries on in `output_dir` by itself.")
    outward = {key: settings.pop(key, None) for key in sorted(keys.OUTPUTS - {"output_dir"})}
    if idle := [f"`{key}`" for key, value in outward.items() if value and value not in ("none", ["none"])]:
        notice(f"A comparison sends nothing to the Hub or a tracker, so these have no effect: {', '.join(idle)}.")
    return settings | {"report_to": ["none"]}


def _seeds(settings: dict[str, Any]) -> list[int]:
    seeds = [settings.get("seed", 42)] if settings.get("seeds") is None else settings["seeds"]
    if not seeds or len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**32 for seed in seeds):
        raise ValueError(f"`seeds` must list different whole numbers from 0 to 2**32 - 1, not {seeds!r:.60}.")
    return seeds


def _baseline(name: str | None, variants: Sequence[Variant]) -> str:
    """An entry with a grid stands for its first point."""
    known = {variant.group: variant.name for variant in reversed(variants)} | {v.name: v.name for v in variants}
    known[UNTRAINED] = UNTRAINED
    require_known("baseline", name := name or variants[0].name, known)
    return known[name]


def _standing_baseline(name: str, results: Sequence[Result]) -> str:
    finished = [*(result.name for result in results if result.finished), UNTRAINED]
    return name if name in finished else finished[0]


def _check_configs(variants: Sequence[Variant], settings: Sequence[dict[str, Any]]) -> None:
    """Before the data is read, which may take minutes."""
    for variant, own in zip(variants, settings, strict=True):
        with blaming(f"Objective {variant.name!r}"):
            config = Recipe(own).config()
        if config.n_gpu > 1:
            raise ValueError("A comparison trains on one GPU. Choose it with CUDA_VISIBLE_DEVICES.")
