"""Making sure that saved models are measured on prompts that they were not trained on."""

from collections.abc import Iterator, Mapping
from typing import Any

from datasets import Dataset

from ..data.audit import Prompts, digest_of_prompts, shared_prompts
from ..recipes.recipe import Recipe
from . import keys
from .held_out import OWN_SET, overlap_note, prompts_of, recipe_splits, text_table
from .quiet import no_notices
from .saved_model import SavedModel


def held_out_by_recipe(given: dict[str, Any], models: Mapping[str, SavedModel]) -> tuple[dict[str, Dataset], list[str]]:
    """The set that the recipe holds out, and notes on it. It is refused unless the rest is what was trained on."""
    if (recipe := _data_recipe(given)) is None:
        raise ValueError("Name the pairs to measure on with `held_out`, or give the recipe that trained the model.")
    with no_notices():
        train, rows, is_left_out = recipe_splits(recipe, recipe.config_without_devices())
    trained, notes = prompts_of(train, given, "train"), []
    digest = digest_of_prompts(trained.prompt_keys)
    for name, model in models.items():
        if model.training_prompts == digest:
            continue
        if not is_left_out:
            raise ValueError("Training with these settings holds no pairs out. Name unseen ones with `held_out`.")
        if model.training_prompts is not None:
            raise ValueError(
                f"{name} was trained on other prompts than these settings give, so it may have seen the held-out "
                "ones. Pass the data, `dataset_train_split`, `test_split_size` and `test_split_seed` (or `seed`) that "
                "trained it, or name unseen pairs with `held_out`."
            )
        notes.append(f"{name} does not record its training prompts. If it had another split, it may have seen these.")
    return {OWN_SET: rows}, [*notes, *_overlaps(trained, {OWN_SET: prompts_of(rows, given, OWN_SET)}, models)]


def notes_on_named_sets(
    sets: Mapping[str, Dataset], given: dict[str, Any], models: Mapping[str, SavedModel]
) -> Iterator[str]:
    """The user chose these sets, and may well mean to measure the fit to the training pairs."""
    held_out = {name: prompts_of(rows, given, name) for name, rows in sets.items()}
    for set_name, prompts in held_out.items():
        digest = digest_of_prompts(prompts.prompt_keys)
        for name in (name for name, model in models.items() if model.training_prompts == digest):
            yield f"The {set_name} set has the very prompts that {name} was trained on, so it is not held out."
    if (recipe := _data_recipe(given)) is not None:
        try:
            with no_notices():
                train = text_table(recipe.load_data(recipe.config_without_devices())[0], "The training set")
            yield from _overlaps(prompts_of(train, given, "train"), held_out, models)
        except (OSError, ValueError):  # The figures do not need it.
            yield "The recipe's training set could not be read, so it may share prompts with these pairs."


def _data_recipe(given: dict[str, Any]) -> Recipe | None:
    if not any(given.get(key) for key in ("dataset_name", "datasets", "dataset_mixer", "dataset_mixture")):
        return None
    return Recipe({key: value for key, value in given.items() if key in keys.HOLDING_OUT | keys.ROWS})


def _overlaps(trained: Prompts, held_out: Mapping[str, Prompts], models: Mapping[str, SavedModel]) -> Iterator[str]:
    is_certain = digest_of_prompts(trained.prompt_keys) in (model.training_prompts for model in models.values())
    for name, prompts in held_out.items():
        if shared := shared_prompts(trained, prompts):
            doubt = f"{shared:,} prompt(s) of the {name} set are in the recipe's training data, and may have been seen."
            yield overlap_note(shared, name) if is_certain else doubt
