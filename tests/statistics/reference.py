"""Answers from scikit-survival. It is run as a script, since pandas must stay out of the tests' own process."""

import json
import sys

import numpy as np
from sksurv.compare import compare_survival
from sksurv.linear_model.coxph import CoxPHOptimizer, CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv


def answers(times, events, risks):
    outcomes, features = Surv.from_arrays(events, times), risks[:, None]
    likelihood = CoxPHOptimizer(features, events, times, alpha=np.zeros(1), ties="breslow")
    return {
        "c_index": concordance_index_censored(events, times, risks)[0],
        "curve": np.array(kaplan_meier_estimator(events, times)).tolist(),
        "limits": kaplan_meier_estimator(events, times, conf_type="log-log")[2].tolist(),
        "log_rank": compare_survival(outcomes, risks > 0)[1],
        "loss": likelihood.nlog_likelihood(np.ones(1)) * len(times),
        "coefficient": CoxPHSurvivalAnalysis(ties="breslow").fit(features, outcomes).coef_[0],
    }


if __name__ == "__main__":
    cohorts = json.load(sys.stdin)
    json.dump({name: answers(*map(np.array, columns)) for name, columns in cohorts.items()}, sys.stdout)
