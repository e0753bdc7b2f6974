"""Mean pooling with logistic regression: the baseline that every evaluation also scores."""

import warnings

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from cdnet.mil.networks.base import Layers, MilNetwork, StackedScores, StandardisedBag, linear

PENALTIES = np.geomspace(1e3, 1e-1, 9)


class MeanPooling(MilNetwork):
    NAME = "mean_pooling"

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        return {"bag": (self.width, self.outputs)}

    def __call__(self, layers: Layers, bag: StandardisedBag, padding: Tensor | None = None) -> StackedScores:
        assert padding is None
        logits = self.patch_logits(layers, bag)
        return StackedScores(logits.mean(1), torch.full_like(logits.mT, 1 / logits.shape[1]))

    def patch_logits(self, layers: Layers, bag: StandardisedBag) -> Tensor:
        return linear(layers, "bag", bag)

    def regress(
        self, means: np.ndarray, targets: np.ndarray, trains: np.ndarray, validates: np.ndarray
    ) -> tuple[Tensor, np.ndarray]:
        """Fits one classifier to the standardised bag means, (B, F), at each penalty.

        Returns the weights, (P,), that had the lowest validation loss, and the loss at each penalty.
        """
        from sklearn.linear_model import LogisticRegression

        labels = targets[:, 0].astype(int) if self.outputs == 1 else targets.argmax(1)
        regression = LogisticRegression(max_iter=1000, warm_start=True)
        training, validation = means[trains], means[validates]
        weights, losses = [], []
        # NumPy and SciPy each bring a BLAS, and the idle one's threads spin while the other works.
        with threadpool_limits(1), warnings.catch_warnings():
            # With few slides in each class, scikit-learn warns that the labels may be a regression target.
            warnings.filterwarnings("ignore", "The number of unique classes")
            for penalty in PENALTIES:
                # Sample weights set the penalty, since scikit-learn names it `C` up to 1.9 and `alpha` after.
                regression.fit(training, labels[trains], np.full(len(training), 1 / penalty))
                layer = np.vstack([regression.coef_.T, regression.intercept_])
                # For two classes scikit-learn fits one logit, which is split between the two outputs.
                weights.append(layer * [-0.5, 0.5] if self.outputs == 2 else layer)
                likelihoods = regression.predict_proba(validation)[np.arange(len(validation)), labels[validates]]
                losses.append(-np.log(likelihoods.clip(1e-12)).mean())
        return torch.from_numpy(weights[np.argmin(losses)]).float().flatten(), np.array(losses)
