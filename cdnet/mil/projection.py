"""Slides as points on a plane, near each other if their features are alike."""

import numpy as np

_FEWEST_FOR_TSNE = 100
_COMPONENTS = 50


def project(means: np.ndarray) -> tuple[np.ndarray, str]:
    """(N, 2) points for (N, F) vectors, and the method's name. Labels and sites have no say in it."""
    centred = means - means.mean(0)
    scaled = centred / np.maximum(centred.std(0), 1e-6 * np.abs(means).max() or 1)
    left, lengths, _ = np.linalg.svd(scaled, full_matrices=False)
    components = np.pad((left * lengths)[:, :_COMPONENTS], ((0, 0), (0, 1)))
    if len(np.unique(components.round(6), axis=0)) < _FEWEST_FOR_TSNE:
        return components[:, :2], "the first two principal components"
    from sklearn.manifold import TSNE

    return TSNE(max_iter=400, random_state=0).fit_transform(components), "t-SNE"
