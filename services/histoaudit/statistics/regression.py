"""Logistic and linear fits, with errors for independent rows and for rows that share patients.

statsmodels takes a second to import, so each function that needs it imports it.
"""

import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit

from histoaudit.statistics.jackknife import Codes, Values

MAX_FIRTH_STEPS = 500
TOLERANCE = 1e-8


@dataclass(frozen=True)
class Fit:
    method: Literal["maximum_likelihood", "firth", "least_squares"]
    design: Values
    coefficients: Values
    standard_errors: Values
    residuals: Values
    weights: Values  # each row's part in the information matrix

    def errors_by_patient(self, patients: Codes) -> Values:
        """The one-step jackknife (Mancl and DeRouen, 2001), and never less than for independent rows.

        NaN for a coefficient that rests on one patient.
        """
        count, width = patients.max() + 1, self.design.shape[1]
        if count == len(patients):
            return self.standard_errors
        if self.method == "firth":  # separated rows leave no residual, however few patients they come from
            return np.full(width, np.nan)
        gradients, information = np.zeros((count, width)), np.zeros((count, width, width))
        np.add.at(gradients, patients, self.design * self.residuals[:, None])
        np.add.at(information, patients, np.einsum("n,ni,nj->nij", self.weights, self.design, self.design))
        remaining = information.sum(axis=0) - information
        inverses = np.linalg.pinv(remaining, rcond=1e-10, hermitian=True)
        identified = np.isclose(np.einsum("pij,pji->pi", inverses, remaining), 1, atol=1e-6).all(axis=0)
        errors = np.linalg.norm(np.einsum("pij,pj->pi", inverses, gradients), axis=0)
        return np.where(identified, np.maximum(errors, self.standard_errors), np.nan)


def fit_linear(design: Values, outcome: Values) -> Fit:
    from statsmodels.regression.linear_model import OLS

    fitted = OLS(outcome, design).fit()
    return Fit("least_squares", design, fitted.params, fitted.bse, fitted.resid, np.ones(len(outcome)))


def fit_logistic(design: Values, outcome: Values) -> Fit:
    """Maximum likelihood or, where that has no finite answer, Firth's penalised likelihood."""
    separated = is_separated(design, outcome)
    coefficients = _firth(design, outcome) if separated else _binomial(design, outcome, np.ones(len(outcome)))
    fitted = expit(design @ coefficients)
    weights = fitted * (1 - fitted)
    errors = np.sqrt(np.diag(_covariance(design, weights)))
    return Fit("firth" if separated else "maximum_likelihood", design, coefficients, errors, outcome - fitted, weights)


def is_separated(design: Values, outcome: Values) -> bool:
    """Whether some direction fits one row better and none worse: Konis's linear program."""
    from scipy.optimize import linprog

    signed = np.unique(design * (2 * outcome - 1)[:, None], axis=0)
    return bool(linprog(-signed.sum(axis=0), -signed, np.zeros(len(signed)), bounds=(-1, 1)).fun < -1e-6)


def _firth(design: Values, outcome: Values) -> Values:
    """The penalty adds to each row half its leverage as a success, and half as a failure."""
    coefficients = np.zeros(design.shape[1])
    for _ in range(MAX_FIRTH_STEPS):
        fitted = expit(design @ coefficients)
        weights = fitted * (1 - fitted)
        leverage = weights * np.sum(design @ _covariance(design, weights) * design, axis=1)
        previous = coefficients
        coefficients = _binomial(design, (outcome + leverage / 2) / (1 + leverage), 1 + leverage)
        if np.abs(coefficients - previous).max() < TOLERANCE:
            break
    return coefficients


def _binomial(design: Values, shares: Values, trials: Values) -> Values:
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM
    from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

    with warnings.catch_warnings(action="ignore", category=PerfectSeparationWarning):  # raised by any exact fit
        return np.asarray(GLM(shares, design, Binomial(), var_weights=trials).fit(tol=1e-12).params)


def _covariance(design: Values, weights: Values) -> Values:
    return np.asarray(np.linalg.inv(design.T * weights @ design), float)
