"""The fold loop that all speech tasks share."""

from collections.abc import Iterable, Iterator, Sequence

from hometune.common import Clip, Splits


def iterate_folds(
    folds: Sequence[Splits[Clip]], synthetic: Splits[Clip], test_clips: Iterable[Clip]
) -> Iterator[tuple[int, Splits[Clip]]]:
    """Yield each fold's index and its splits, with the `synthetic` training and development clips added.

    A fold is tested on its own speaker only, including augmented copies. The last fold, whose model is saved, is
    tested on the rest of `test_clips`.
    """
    remaining = list(dict.fromkeys(test_clips))
    for index, fold in enumerate(folds):
        origins = {clip.origin for clip in (remaining if index + 1 == len(folds) else fold.test)}
        test = [clip for clip in remaining if clip.origin in origins]
        remaining = [clip for clip in remaining if clip.origin not in origins]
        yield index, Splits(fold.train + synthetic.train, fold.development + synthetic.development, test)
