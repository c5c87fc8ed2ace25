"""Runs scikit-learn and SciPy on gpuops.numpy and on NumPy, and prints what differs, as JSON.

It is a process of its own, since SciPy reads SCIPY_ARRAY_API when it is imported.
"""

import json
import operator
import os
import traceback
import warnings

os.environ["SCIPY_ARRAY_API"] = "1"

import gpuops.numpy as xp
import numpy as np
import sklearn
from scipy import fft, special, stats
from sklearn import (
    calibration,
    decomposition,
    discriminant_analysis,
    kernel_approximation,
    linear_model,
    metrics,
    mixture,
    model_selection,
    naive_bayes,
    pipeline,
    preprocessing,
)

rng = np.random.default_rng(0)
LABELS, GUESSES = rng.integers(0, 3, (2, 40))
ROWS = rng.normal(size=(40, 4)) + LABELS[:, None]
A, B, C = rng.uniform(0.1, 0.9, (3, 3, 24))
TARGETS = abs(ROWS @ [1, 2, 0, -1]) + rng.uniform(0.1, 1, 40)
ESTIMATES, CHANCES = TARGETS + rng.uniform(0, 1, 40), rng.uniform(0.1, 0.9, 40)

ridge = linear_model.Ridge(solver="svd")
logistic = linear_model.LogisticRegression(tol=1e-9)
scaler = preprocessing.StandardScaler()
ESTIMATORS = [
    calibration.CalibratedClassifierCV(
        discriminant_analysis.LinearDiscriminantAnalysis(), method="temperature", cv=2
    ),
    decomposition.PCA(2),
    decomposition.PCA(2, svd_solver="full"),
    decomposition.PCA(2, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    kernel_approximation.Nystroem(n_components=5, random_state=0),
    logistic,
    linear_model.PoissonRegressor(tol=1e-9),
    ridge,
    linear_model.RidgeCV(),
    linear_model.RidgeClassifier(solver="svd"),
    linear_model.RidgeClassifierCV(),
    mixture.GaussianMixture(2, init_params="random_from_data", max_iter=5, random_state=0),
    model_selection.GridSearchCV(ridge, {"alpha": [0.1, 9]}, cv=2, error_score="raise"),
    model_selection.RandomizedSearchCV(ridge, {"alpha": [0.1, 9]}, cv=2, n_iter=2, random_state=0),
    naive_bayes.GaussianNB(),
    pipeline.FeatureUnion([("a", scaler), ("b", preprocessing.Normalizer())]),
    pipeline.make_pipeline(scaler, ridge),
    preprocessing.Binarizer(),
    preprocessing.KernelCenterer(),
    preprocessing.LabelBinarizer(),
    preprocessing.LabelEncoder(),
    preprocessing.MaxAbsScaler(),
    preprocessing.MinMaxScaler(),
    preprocessing.Normalizer(),
    preprocessing.PolynomialFeatures(),
    scaler,
]


def fit_and_use(estimator, rows, labels, targets):
    name, fitted = type(estimator).__name__, sklearn.clone(estimator)
    if name.startswith("Label"):
        return fitted.inverse_transform(encoded := fitted.fit_transform(labels)), encoded
    rows = rows @ rows.T if name == "KernelCenterer" else rows
    fitted.fit(rows, labels if sklearn.base.is_classifier(fitted) else targets)
    methods = [m for m in ("predict", "predict_proba", "transform") if hasattr(fitted, m)]
    # A discriminant's sign is that of a singular vector, which is open.
    results = [getattr(fitted, method)(rows) for method in methods]
    return [abs(each) if name.startswith("LinearDisc") else each for each in results]


def calls(module, names, *args, **options):
    return {
        f"{name}{options or ''}": (operator.attrgetter(name)(module), args, options)
        for name in names.split()
    }


def resampled(function, *args, **options):
    """With the same random numbers for each namespace."""
    return lambda *data: function(data, *args, n_resamples=19, rng=1, **options)


def mean_of(x, axis):
    return x.mean(axis=axis)


GROUPS = {
    "estimators": {
        " ".join(repr(each).split()): (fit_and_use, (each, ROWS, LABELS, TARGETS), {})
        for each in ESTIMATORS
    },
    "metrics": {
        **calls(metrics, """accuracy_score balanced_accuracy_score cohen_kappa_score
            confusion_matrix hamming_loss multilabel_confusion_matrix zero_one_loss
            precision_recall_fscore_support""", LABELS, GUESSES),
        **calls(metrics, "f1_score jaccard_score precision_score recall_score", LABELS, GUESSES,
            average="macro"),
        **calls(metrics, "fbeta_score", LABELS, GUESSES, beta=2, average="weighted"),
        **calls(metrics, """average_precision_score brier_score_loss d2_brier_score
            d2_log_loss_score det_curve log_loss precision_recall_curve roc_curve""",
            LABELS % 2, CHANCES),
        **calls(metrics, """d2_absolute_error_score d2_pinball_score d2_tweedie_score
            explained_variance_score max_error mean_absolute_error mean_absolute_percentage_error
            mean_gamma_deviance mean_pinball_loss mean_poisson_deviance mean_squared_error
            mean_squared_log_error mean_tweedie_deviance median_absolute_error r2_score
            root_mean_squared_error root_mean_squared_log_error""", TARGETS, ESTIMATES),
        **calls(metrics.pairwise, """additive_chi2_kernel chi2_kernel cosine_distances
            cosine_similarity euclidean_distances laplacian_kernel linear_kernel
            manhattan_distances paired_cosine_distances paired_euclidean_distances
            paired_manhattan_distances pairwise_distances pairwise_distances_argmin
            pairwise_kernels polynomial_kernel rbf_kernel sigmoid_kernel""", A, B),
        **calls(metrics, "calinski_harabasz_score davies_bouldin_score", ROWS, LABELS),
    },
    "fft": {
        **calls(fft, """fft ifft fft2 ifft2 fftn ifftn irfft irfft2 irfftn hfft hfft2 hfftn
            fftshift ifftshift""", A + 1j * B),
        **calls(fft, """rfft rfft2 rfftn ihfft ihfft2 ihfftn dct idct dst idst dctn idctn dstn
            idstn""", A),
        **calls(fft, "fht ifht", A, 0.1, 0.5),
        "fftfreq": (lambda x: fft.fftfreq(5, xp=x.__array_namespace__()), (A,), {}),
        "rfftfreq": (lambda x: fft.rfftfreq(5, xp=x.__array_namespace__()), (A,), {}),
    },
    "stats": {
        **calls(stats, """circmean circstd circvar combine_pvalues describe differential_entropy
            chisquare entropy false_discovery_control gmean gstd gzscore hmean iqr jarque_bera
            kstat kstatvar kurtosis kurtosistest lmoment median_abs_deviation mode normaltest
            power_divergence rankdata sem skew skewtest tmax tmean tmin tsem tstd tvar variation
            wilcoxon zscore""", A, axis=1),
        **calls(stats, """ansari brunnermunzel chatterjeexi cramervonmises_2samp
            epps_singleton_2samp mannwhitneyu mood pearsonr spearmanrho ttest_ind ttest_rel
            zmap""", A, B, axis=1),
        **calls(stats, "alexandergovern bartlett f_oneway fligner friedmanchisquare kruskal levene",
            A, B, C, axis=1),
        **calls(stats, "pmean quantile trim_mean ttest_1samp", A, 0.25, axis=1),
        **calls(stats, "boxcox_llf yeojohnson_llf", 0.5, A.T),
        **calls(stats, "cramervonmises ks_1samp", A[0], special.ndtr),
        **calls(stats, "directional_stats sigmaclip", A.T),
        **calls(stats, "moment", A, 3, axis=1),
        **calls(stats, "ttest_ind_from_stats", A, B, 9, C, B, 12),
        "bootstrap": (resampled(stats.bootstrap, mean_of, method="percentile"), (A[0],), {}),
        "permutation_test": (
            resampled(stats.permutation_test, mean_of, permutation_type="samples"),
            (A[0] - 0.5,), {}),
        "monte_carlo_test": (lambda x, null: stats.monte_carlo_test(
            x, lambda size: null, mean_of, n_resamples=3), (A[0], B), {}),
        "power": (lambda x: stats.power(lambda x, axis: stats.ttest_1samp(x, 0.4, axis=axis),
            lambda size: x, x.__array_namespace__().asarray(24), n_resamples=3), (A,), {}),
    },
    "special": {
        **calls(special, """cbrt cosdg cosm1 cotdg digamma ellipk ellipkm1 entr erf erfc erfcx
            erfinv exp1 exp10 exp2 expi expit exprel gamma gammaln gammasgn i0 i0e i1 i1e j0 j1 k0
            k0e k1 k1e log_ndtr log_softmax loggamma logit logsumexp ndtr ndtri psi rgamma sinc
            sindg softmax spence tandg y0 y1 zetac""", A),
        **calls(special, """betaln binom boxcox boxcox1p chdtr chdtrc chdtri gammainc gammaincc
            gammainccinv gammaincinv huber inv_boxcox inv_boxcox1p kl_div pdtr pdtrc pdtri poch
            pseudo_huber rel_entr stdtr stdtrit xlog1py xlogy zeta""", A + 2, B),
        **calls(special, "betainc betaincc betaincinv fdtr fdtrc fdtri gdtr gdtrc hyp1f1 radian",
            A, B, C),
        **calls(special, "bdtr bdtrc bdtri lpmv nbdtr nbdtrc nbdtri", LABELS + 1, LABELS + 4,
            CHANCES),
        **calls(special, "expn polygamma yn", LABELS, CHANCES),
        **calls(special, "multigammaln", A + 2, 3),
    },
}  # fmt: skip


def leaves(result):
    if isinstance(result, (tuple, list)):
        return [leaf for item in result for leaf in leaves(item)]
    if hasattr(result, "dtype") or isinstance(result, (int, float)):
        return [result]
    return leaves([item for name, item in vars(result).items() if not name.startswith("_")])


def compare(function, args, options):
    theirs = leaves(
        function(*(np.copy(a) if type(a) is np.ndarray else a for a in args), **options)
    )
    with sklearn.config_context(array_api_dispatch=True):
        args = [xp.asarray(each) if type(each) is np.ndarray else each for each in args]
        ours = leaves(function(*args, **options))
    assert len(ours) == len(theirs) > 0
    for mine, reference in zip(ours, theirs, strict=True):
        assert isinstance(mine, xp.Array) or not np.ndim(reference), f"it gave {type(mine)}"
        np.testing.assert_allclose(np.asarray(mine), reference, 1e-6, 1e-7)
        assert np.shape(mine) == np.shape(reference)


def failure(*call):
    try:
        compare(*call)
    except Exception:
        return traceback.format_exc(-4)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    outcomes = {
        group: {name: failure(*call) for name, call in members.items()}
        for group, members in GROUPS.items()
    }
    print(json.dumps(outcomes))
