"""The frozen migration from format 1, which identified a class by its name and its fields, to format 2."""

from typing import Any

import numpy as np

from copula_ppl.storage._records import Content, Record
from copula_ppl.storage._registry import format_signature

TAG_BY_SIGNATURE = {
    "ASO(rank, ridge_strength, strength)": "priors.aso",
    "Anchors(points, precisions)": "dependence.anchors",
    "Archimedean(kind, varying)": "dependence.archimedean",
    "AsymmetricLaplace(quantile)": "families.asymmetric_laplace",
    "Basis(inducing, kernel, projection)": "gaussian_process.basis",
    "BasisColumns(bases, encoding, noise)": "gaussian_process.basis_columns",
    "Bernoulli()": "families.bernoulli",
    "Beta()": "families.beta",
    "Catalogue(domains, item_domain, items, users)": "links.catalogue",
    "Cauchy()": "families.cauchy",
    "Censored(base, lower, upper)": "families.censored",
    (
        "Centres(blend, forest, linear, plain, processes, residual_forest, residual_scale, warps)"
    ): "stacking.location_learners",
    "Clustered(between, mean, n_clusters, strength, within)": "priors.clustered",
    "CollapsedModel(floor, names, num_members, prior, response, shapes, tails)": "gaussian_process.collapsed_model",
    "CollectiveLinkGP(epochs, implicit, kernel, link, random_state, rank, sharing)": "links.collective_link_gp",
    "Columns(levels, named, names)": "data.schema",
    "Coordinate(categorical, feature, knots, values)": "dependence.coordinate",
    "CopulaNetwork(by, parents, random_state, varying)": "dependence.copula_network",
    "Coupled(between, kernel, points, root, rows, tasks, weights)": "gaussian_process.dense_multi_task_posterior",
    "Design(categorical, centre, curved, highest, lowest, mean_size, numeric, spread)": "data.standardisation",
    "Dirty(sparse_strength, strength)": "priors.dirty",
    "Encoding(centre, design, levels, middle, spread, width)": "stacking.encoding",
    "Ensemble(centres, encoding, highest, lowest, middle, spreads)": "stacking.ensemble",
    "Evidence(estimate, precision)": "priors.likelihood_approximation",
    "Factors(centre, highest, loadings, lowest, noise, positions, spread)": "data.factor_model",
    "Features(factors, flagged, given, levels, named, names, stand_ins)": "data.feature_schema",
    (
        "FittedMarginals(extend, findings, inputs, log_scores, model, posterior, predictive, rows, scores, shape)"
    ): "marginals.fitted_marginals",
    "Forest(children, features, roots, thresholds, values)": "stacking.forest",
    "Fused(edges, strength)": "priors.fused",
    "Gamma()": "families.gamma",
    "Gate(means, regression)": "mixture.gate",
    "GaussianProcess(family, method, num_inducing, scale, tasks)": "gaussian_process.gaussian_process",
    "Graph(edges, strength)": "priors.graph",
    "GraphSettings(penalty, reweighting, ridge)": "dependence.graph_settings",
    "GroupLasso(over, q, strength)": "priors.group_lasso",
    "Guide(factors, mean, order)": "inference.guide",
    "Hierarchical(strength)": "priors.hierarchical",
    "History(cold_cells, cold_rows, seen, settings, varied)": "warm_start_state",
    "Horseshoe(strength)": "priors.horseshoe",
    "HurdleGamma()": "families.hurdle_gamma",
    "Independent()": "dependence.independent",
    "Independent(strength)": "priors.independent",
    "Intervals(correlation, lower, upper)": "dependence.intervals",
    "JohnsonSU()": "families.johnson_su",
    "Kernel(linear, noise, relevance, smooth)": "stacking.kernel",
    "KernelFeatures(basis, encoding)": "gaussian_process.kernel_features",
    "KernelPrior(kronecker, num_inputs, num_tasks, num_terms, spread, ties)": "gaussian_process.kernel_prior",
    "Kronecker(between, kernel, points, rows, shrink, tasks, weights)": "gaussian_process.kronecker_posterior",
    "LKJ(concentration, num_points)": "dependence.lkj",
    "Laplace()": "families.laplace",
    "Lasso(strength)": "priors.lasso",
    "LatentModel(amplitude, evidence, noise, num_terms, others, response, usual_miss)": "gaussian_process.latent_model",
    "Layout(kernel, sharing, size)": "links.layout",
    "Leads(mean, variance)": "data.auxiliary_index_moments",
    "Linear(family, prior, scale, shared_units)": "linear.linear",
    "LinearModel(design, least_squares, location, means, noise, others, response, shared_units)": "linear.linear_model",
    "Link(pair, tau, worth)": "dependence.tree_edge",
    "LogNormal()": "families.log_normal",
    "LowRank(rank, strength)": "priors.low_rank",
    "MAP(max_steps, tolerance)": "inference.map",
    "Members(encoding, floor, log_widening, noise, processes, states)": "gaussian_process.conditioned_samples",
    "Mixture(component, n_components)": "mixture.mixture",
    "MixtureModel(basis, component_sites, components, gate_sites, gates, single)": "mixture.mixture_model",
    "MultiTaskCopula(dependence, inference, marginals, mesh, random_state, warm_start)": "multi_task_copula",
    "NUTS(max_tree_depth, num_chains, num_samples, num_warmup, target_accept_prob)": "inference.nuts",
    "NegativeBinomial(exposure)": "families.negative_binomial",
    "Network(edges, strengths, weights)": "dependence.network",
    "NoiseBasis(centre, encoding, smooth)": "gaussian_process.noise_basis",
    "Normal()": "families.normal",
    "Observations(censored, columns, declared, groups, leads, ordered, values)": "data.observations",
    "OneTask(kernel, points, root, weights)": "gaussian_process.task_posterior",
    "Ordinal(levels)": "families.ordinal",
    "Pair(df, family, rotation)": "dependence.pair_copula",
    (
        "PenalisedModel(design, found, least_squares, location, means, noise, others, response, shared_units)"
    ): "linear.penalised_model",
    "Poisson(exposure)": "families.poisson",
    "Posterior(diagnostics, draws, guide, method, problem, stats)": "inference.posterior",
    "Predictive(draws, model, seeds)": "marginals.predictive",
    "Process(centre, layout, shared, variance)": "links.posterior_process",
    "Process(kernel, noise, points, precision, weights)": "stacking.process",
    "Program(features, function, labels, tasks)": "custom.program",
    "Regression(evidence, level_evidence, mask, prefix, prior, tasks, typical)": "marginals.regression",
    "Response(centre, constants, families, floor, offsets, spread)": "marginals.response",
    "Ridge(intercept, weights)": "numerics.ridge",
    "RobustFeatures(outlier_strength, strength)": "priors.robust_features",
    "RobustLowRank(outlier_strength, rank, strength)": "priors.robust_low_rank",
    "Rows(domain, item, user)": "links.rating_codes",
    "SVI(max_steps, num_samples, tolerance)": "inference.svi",
    "Sample(allowed, intervals, points, rows, scores, seed, tails, unseen)": "dependence.training_scores",
    "Scores(lower, upper)": "marginals.scores",
    "Separate(tasks)": "gaussian_process.independent_posteriors",
    (
        "Settings(bandwidth, contrast, num_layers, num_seeds, penalty, prediction_bandwidth, "
        "propagation_bandwidth, shrinkage, step, support, threshold)"
    ): "dependence.spagraphr_settings",
    "Shared(level, loading, mean, noise, spread, taste, warp)": "links.shared_parameters",
    "Site(dims, name, shape, standard)": "inference.site",
    (
        "SpaGraphR(bandwidth, contrast, feature_weights, forbidden, mesh, num_layers, num_seeds, penalty, "
        "prediction_bandwidth, propagation_bandwidth, random_state, shrinkage, step, support, tails, "
        "threshold)"
    ): "dependence.spagraphr",
    "SparseLowRank(rank, sparse_strength, strength)": "priors.sparse_low_rank",
    "Spreads(forest, kernels, linear)": "stacking.scale_learners",
    "StackModel(blend, noise, response, worth)": "stacking.stack_model",
    "State(between, kernels, noise_weights)": "gaussian_process.hyperparameters",
    "StaticGraph(forbidden, penalty, random_state, tails)": "dependence.static_graph",
    "Strength(centre, coordinates, high, intercept, low, weights)": "dependence.parameter_regression",
    "StudentT(df)": "families.student_t",
    "Sum(a, b)": "priors.sum",
    "Table(columns, groups, values)": "data.table",
    "Tails(df, factors)": "dependence.student_t_weights",
    "TaskProcess(bags, pool, unevenness)": "stacking.task_process",
    "Tasks(dim, positions)": "marginals.task_subset",
    "Tie(between, centre, within)": "gaussian_process.hierarchical_normal",
    "Tree(groups, strength)": "priors.tree",
    "TreeCopula(edges, families, random_state, varying)": "dependence.tree_copula",
    "Unevenness(level, power)": "stacking.noise_multiplier",
    "UserModel(levels, program)": "custom.user_model",
    "Warp(centre, high, low, pole, side, spread)": "stacking.warp",
    "Warp(gain, shift, sinh)": "distributions.warp",
    "Warped(base)": "families.warped",
    "ZeroInflatedNegativeBinomial(exposure)": "families.zero_inflated_negative_binomial",
    "ZeroInflatedPoisson(exposure)": "families.zero_inflated_poisson",
    "_Figures(ensemble)": "stacking.predictions",
    "_Plain(evidence, given, level_evidence, mask, prefix, prior, tasks, typical)": "linear.point_regression",
}


def convert_document(document: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON `document` with the keys and the tags of format 2."""
    entries = []
    for entry in document["objects"]:
        signature = format_signature(entry["type"], entry["fields"])
        is_user_class = entry.get("own", False)
        tag = signature if is_user_class else TAG_BY_SIGNATURE[signature]
        attributes = entry.get("state", {})
        entries.append(
            {"tag": tag, "is_user_class": is_user_class, "fields": entry["fields"], "attributes": attributes}
        )
    return document | {"objects": entries, "required_code": document["needs"]}


def migrate_content(content: Content) -> None:
    """Rewrite the records whose fields differ in format 2."""
    if content.model.tag == "multi_task_copula" or "marginals_" in content.model.attributes:
        _migrate_estimator(content)


def _migrate_estimator(content: Content) -> None:
    marginal_fields = content.model.attributes["marginals_"].fields
    features, outputs = content.model.attributes.pop("_training")
    dataset = Record("data.dataset", False, {"features": features, "outputs": outputs})
    content.model.attributes["_dataset"] = dataset
    feature_count = features.fields["values"].shape[1]
    task_count = outputs.fields["values"].shape[1]
    marginal_fields["inputs"] = _split_inputs(
        marginal_fields["inputs"], marginal_fields["model"], feature_count, task_count
    )
    content.records += dataset, marginal_fields["inputs"]
    if (fingerprint := content.fingerprint) is not None:
        inputs = _split_inputs(fingerprint["inputs"], marginal_fields["model"], feature_count, task_count)
        content.records.append(inputs)
        task_names = content.model.attributes["task_names_"]
        content.fingerprint = {
            "probe": {"inputs": inputs, "outputs": fingerprint["outputs"]},
            "expected": {
                f"log density of output {index}, {str(name)!r},": fingerprint["log_density"][..., index]
                for index, name in enumerate(task_names)
            },
        }


def _split_inputs(matrix: np.ndarray, model: Record, feature_count: int, task_count: int) -> Record:
    """Return the `ModelInputs` of a matrix whose columns after the features were the model's derived inputs."""
    derived_columns = matrix[:, feature_count:]
    row_count = len(matrix)
    derived_inputs = {}
    if model.tag == "stacking.stack_model":
        predictions = derived_columns.reshape(row_count, -1, task_count)
        derived_inputs = {"locations": predictions[:, :5], "log_scales": predictions[:, 5:]}
    elif model.tag == "gaussian_process.collapsed_model":
        moments = derived_columns.reshape(row_count, -1, 2, task_count)
        derived_inputs = {"means": moments[:, :, 0], "log_scales": moments[:, :, 1]}
    elif model.tag == "gaussian_process.latent_model":
        basis_column_count = derived_columns.shape[1] - model.fields["num_terms"]
        bases = derived_columns[:, :basis_column_count].reshape(row_count, len(model.fields["usual_miss"]), -1)
        derived_inputs = {
            "basis": bases[..., :-1],
            "residual_variances": bases[..., -1],
            "noise_terms": derived_columns[:, basis_column_count:],
        }
    elif derived_columns.shape[1]:
        derived_inputs = {"basis": derived_columns}
    return Record("marginals.model_inputs", False, {"features": matrix[:, :feature_count], "derived": derived_inputs})
