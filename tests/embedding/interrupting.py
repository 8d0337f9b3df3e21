"""A run that is stopped just after a checkpoint."""

import pytest

from riemopt.embedding import _fitting


def interrupt(model, edges, path, stop):
    def save_and_stop(snapshot, path, save=_fitting.save_snapshot):
        if len(snapshot.losses) == stop:
            save(snapshot, path)
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_fitting.CheckpointTimer, "is_due", True)
        patch.setattr(_fitting, "save_snapshot", save_and_stop)
        model.fit(edges, checkpoint=path)
