"""From files and data sets to tokenised, labelled and audited preference pairs."""

from .audit import Audit, shared_prompts
from .describe import describe_pairs
from .files import load_pairs
from .prepare import prepare_pairs
from .settings import DataSettings, PairSettings, SourceSettings
from .splits import load_splits
from .splitting import split_by_prompt

__all__ = [
    "Audit",
    "DataSettings",
    "PairSettings",
    "SourceSettings",
    "describe_pairs",
    "load_pairs",
    "load_splits",
    "prepare_pairs",
    "shared_prompts",
    "split_by_prompt",
]
