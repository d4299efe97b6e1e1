"""The frozen migration from format 2 to format 3, which renamed fields."""

from copula_ppl.storage._records import Content, Record

RENAMED_FIELDS: dict[str, dict[str, str | None]] = {
    "data.factor_model": {
        "positions": "column_indices",
        "centre": "mean",
        "spread": "std",
        "lowest": "minimum",
        "highest": "maximum",
        "noise": "noise_std",
    },
    "data.feature_schema": {
        "named": "is_named",
        "given": "raw_schema",
        "flagged": "flagged_indices",
        "factors": "factor_model",
        "stand_ins": "fill_values",
    },
    "data.observations": {"declared": "declared_levels", "ordered": "is_ordered", "leads": "index_moments"},
    "data.schema": {"named": "is_named"},
    "data.standardisation": {
        "numeric": "numeric_indices",
        "curved": "nonbinary_indices",
        "categorical": "categorical_features",
        "centre": "mean",
        "spread": "std",
        "lowest": "minimum",
        "highest": "maximum",
        "mean_size": "mean_magnitude",
    },
    "dependence.coordinate": {"feature": "feature_index", "categorical": "is_categorical"},
    "dependence.copula_network": {"_column": "_group_column", "_codes": "_group_codes"},
    "dependence.lkj": {"_paired": "_paired_correlations"},
    "dependence.network": {"edges": "edge_mask", "strengths": "regressions"},
    "dependence.parameter_regression": {"centre": "term_means"},
    "dependence.spagraphr": {"_sample": "_training_scores"},
    "dependence.static_graph": {"_sample": "_training_scores"},
    "dependence.training_scores": {
        "rows": "row_indices",
        "allowed": "allowed_mask",
        "unseen": "unobserved_mask",
        "tails": "t_weights",
    },
    "dependence.tree_copula": {"_ends": "_edge_indices", "_links": "_fitted_edges"},
    "dependence.tree_edge": {"worth": "bic_score"},
    "distributions.warp": {"sinh": "sinh_curvatures", "shift": "offsets", "gain": "scale_factors"},
    "gaussian_process.basis": {"inducing": "inducing_points"},
    "gaussian_process.basis_columns": {"noise": "noise_basis"},
    "gaussian_process.collapsed_model": {
        "floor": "min_noise_scales",
        "tails": "raw_tail_weights",
        "shapes": "warp_samples",
        "num_members": None,
        "names": "feature_names",
    },
    "gaussian_process.conditioned_samples": {
        "noise": "noise_basis",
        "floor": "min_noise_scales",
        "states": "hyperparameters",
        "processes": "posteriors",
        "log_widening": "log_scale_corrections",
    },
    "gaussian_process.dense_multi_task_posterior": {
        "between": "task_covariance",
        "rows": "row_indices",
        "tasks": "task_indices",
        "root": "precision_factor",
    },
    "gaussian_process.hierarchical_normal": {"centre": "location", "between": "mean_scale", "within": "task_scale"},
    "gaussian_process.hyperparameters": {"between": "task_covariance"},
    "gaussian_process.kernel_prior": {
        "num_inputs": "feature_count",
        "num_terms": "noise_term_count",
        "num_tasks": "task_count",
        "kronecker": "is_kronecker",
        "ties": "site_priors",
        "spread": "output_scales",
    },
    "gaussian_process.kronecker_posterior": {
        "between": "task_covariance",
        "rows": "row_vectors",
        "tasks": "task_vectors",
        "shrink": "eigen_precisions",
    },
    "gaussian_process.latent_model": {
        "evidence": "weight_likelihood",
        "others": "auxiliary_regressions",
        "noise": "noise_scales",
        "amplitude": "amplitudes",
        "usual_miss": "max_residual_variances",
        "num_terms": None,
    },
    "gaussian_process.noise_basis": {"smooth": "smooth_basis", "centre": "term_means"},
    "gaussian_process.task_posterior": {"root": "precision_factor"},
    "inference.site": {"standard": "is_standard_normal"},
    "linear.linear_model": {
        "others": "parameter_regressions",
        "noise": "initial_scale",
        "means": "intercept_likelihood",
        "least_squares": None,
    },
    "linear.penalised_model": {
        "others": "parameter_regressions",
        "noise": "initial_scale",
        "means": "intercept_likelihood",
        "least_squares": None,
        "found": "prior_attributes",
    },
    "linear.point_regression": {
        "typical": "typical_scale",
        "evidence": "weight_likelihood",
        "level_evidence": "level_likelihoods",
        "given": "fixed_value",
    },
    "links.collective_link_gp": {"_rated": "_rated_codes", "_linked": "_linked_ratings"},
    "links.layout": {"size": "domain_count"},
    "links.posterior_process": {"shared": "parameters", "centre": "point_mean", "variance": "point_variance"},
    "links.shared_parameters": {
        "level": "level_scale",
        "taste": "taste_scale",
        "noise": "noise_scale",
        "spread": "point_scale",
    },
    "marginals.fitted_marginals": {"extend": "derive_inputs", "shape": "padded_shape"},
    "marginals.regression": {
        "typical": "typical_scale",
        "evidence": "weight_likelihood",
        "level_evidence": "level_likelihoods",
    },
    "marginals.response": {"spread": "std", "floor": "min_scale"},
    "marginals.task_subset": {"positions": "indices"},
    "mixture.gate": {"means": "intercept_likelihood"},
    "mixture.mixture_model": {"single": "template", "basis": "basis_names"},
    "multi_task_copula": {"_single": "_is_single_output", "_history": "_warm_start_state"},
    "stacking.drift": {"rates": "variance_rates", "span": "duration", "memories": "time_constants"},
    "stacking.encoding": {
        "levels": "frequent_levels",
        "middle": "medians",
        "width": "compression_scales",
        "centre": "compressed_means",
        "spread": "compressed_stds",
    },
    "stacking.ensemble": {
        "centres": "location_learners",
        "spreads": "scale_learners",
        "middle": "log_scale_means",
        "lowest": "min_log_scales",
        "highest": "max_log_scales",
    },
    "stacking.extrapolation": {"lowest": "lower_bounds", "highest": "upper_bounds"},
    "stacking.forest": {"roots": "root_indices"},
    "stacking.kernel": {"smooth": "matern_variance", "linear": "linear_variance", "noise": "noise_variance"},
    "stacking.location_learners": {"plain": "linear", "linear": "warped_linear", "blend": "blend_weights"},
    "stacking.noise_multiplier": {"power": "exponent", "level": "log_normaliser"},
    "stacking.process": {"noise": "noise_variances"},
    "stacking.scale_learners": {"kernels": "kernel_regressions"},
    "stacking.stack_model": {"blend": "blend_weights", "noise": "noise_scales", "worth": "likelihood_weight"},
    "stacking.task_process": {"pool": "variance_points", "unevenness": "noise_multiplier"},
    "stacking.warp": {"side": "sign", "low": "lower", "high": "upper", "centre": "mean", "spread": "std"},
    "warm_start_state": {
        "seen": "row_hashes",
        "cold_rows": "cold_row_count",
        "cold_cells": "cold_observation_counts",
        "varied": "varying_mask",
    },
}
"""By tag, the new name of each renamed field or private attribute, or None for one that was removed."""


def migrate_content(content: Content) -> None:
    """Rewrite the records whose fields differ in format 3."""
    for record in content.records:
        if record.tag == "marginals.fitted_marginals":
            record.fields["is_flexible_choice"] = record.fields["findings"].get("choice", "linear") != "linear"
        new_names = _find_inherited_names(record) if record.is_user_class else RENAMED_FIELDS.get(record.tag, {})
        record.rename_fields(new_names)


def _find_inherited_names(record: Record) -> dict[str, str | None]:
    """Return the renames of the estimator that a user's class extends, which its private attributes identify."""
    matches = (names for names in RENAMED_FIELDS.values() if names.keys() <= record.attributes.keys())
    return max(matches, key=len, default={})
