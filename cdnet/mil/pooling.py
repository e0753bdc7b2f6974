"""Mean pooling with logistic regression: the floor that any cleverer classifier has to beat."""

import warnings

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from cdnet.mil.network import Layers, Network, StackedScores, Tiles, linear

PENALTIES = np.geomspace(1e3, 1e-1, 9)


class MeanPooling(Network):
    NAME = "mean_pooling"

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        return {"bag": (self.width, self.outputs)}

    def __call__(self, layers: Layers, tiles: Tiles, padding: Tensor | None = None) -> StackedScores:
        assert padding is None
        alone = self.tile_scores(layers, tiles)
        return StackedScores(alone.mean(1), torch.full_like(alone.mT, 1 / alone.shape[1]))

    def tile_scores(self, layers: Layers, tiles: Tiles) -> Tensor:
        return linear(layers, "bag", tiles)

    def regress(
        self, means: np.ndarray, targets: np.ndarray, trains: np.ndarray, validates: np.ndarray
    ) -> tuple[Tensor, np.ndarray]:
        """One classifier, (P,), at the penalty of least validation loss, and that loss at each penalty.

        `means`, (B, F), are standardised.
        """
        from sklearn.linear_model import LogisticRegression

        labels = targets[:, 0].astype(int) if self.outputs == 1 else targets.argmax(1)
        regression, rows, losses = LogisticRegression(max_iter=1000, warm_start=True), [], []
        trained, held = means[trains], means[validates]
        # NumPy and SciPy each bring a BLAS, whose threads spin while the other's work.
        with threadpool_limits(1), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")  # it suspects a regression's targets
            for penalty in PENALTIES:
                # As weights, since scikit-learn calls the penalty `C` up to 1.9 and `alpha` after.
                regression.fit(trained, labels[trains], np.full(len(trained), 1 / penalty))
                row = np.vstack([regression.coef_.T, regression.intercept_])
                rows.append(row * [-0.5, 0.5] if self.outputs == 2 else row)
                likelihoods = regression.predict_proba(held)[np.arange(len(held)), labels[validates]]
                losses.append(-np.log(likelihoods.clip(1e-12)).mean())
        return torch.from_numpy(rows[np.argmin(losses)]).float().flatten(), np.array(losses)
