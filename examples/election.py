"""Predict four answers of different kinds together: a count, two ratings and a vote.

The data are 944 respondents to the American National Election Studies of 1996, as bundled with statsmodels, which
this example needs. It saves election_checks.png and election_pairs.png.
"""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split
from statsmodels.datasets import anes96

import copula_ppl as cp

survey = anes96.load_pandas().data
X = survey[["age", "educ", "income"]]

# An ordered category declares a rating. Here each runs from 1, extremely liberal, to 7, extremely conservative.
rating_dtype = pd.CategoricalDtype(range(1, 8), ordered=True)
Y = pd.DataFrame(
    {
        "own view": survey["selfLR"].astype(int).astype(rating_dtype),
        "view of Clinton": survey["ClinLR"].astype(int).astype(rating_dtype),
        "days of TV news": survey["TVnews"].astype(int),
        "vote": np.where(survey["vote"] == 1, "Dole", "Clinton"),
    }
)
X_train, X_test, Y_train, Y_test = train_test_split(X, Y, random_state=0)

# The ratings and the vote get their families from their dtypes. The count first gets a Poisson family.
marginals = cp.Linear(family={"days of TV news": "poisson"}, scale="constant")
model = cp.MultiTaskCopula(marginals, cp.StaticGraph(tails="gaussian")).fit(X_train, Y_train)

# Check each output on the training rows, by their out-of-sample scores. The count is outside its band: it is at
# most seven, and seven is frequent, which no Poisson distribution can represent.
axes = cp.plots.calibration(model)
axes[0].figure.savefig("election_checks.png", dpi=80)

# A count with an upper bound is better modelled as eight ordered levels.
model.set_params(marginals=cp.Linear(family={"days of TV news": "ordinal"}, scale="constant"))
poisson_log_density = model.predict_dist(X_test).log_prob(Y_test)
joint = model.fit(X_train, Y_train).predict_dist(X_test)
ordinal_log_density = joint.log_prob(Y_test)
improvement = ordinal_log_density - poisson_log_density
print(f"Held-out gain of ordered levels over a Poisson count: {improvement.mean():.2f} nats per respondent")
improvement = ordinal_log_density - joint.marginal_log_prob(Y_test).sum(axis=1)
print(f"Held-out gain of the copula over independent answers: {improvement.mean():.2f} nats per respondent")

# Age, education and income are weak predictors of the vote. The same fit can condition on the other answers.
dole_mask = (Y_test["vote"] == "Dole").to_numpy()
conditional = joint.condition(Y_test.drop(columns="vote"))
for source, distribution in {"the features": joint, "the features and the other answers": conditional}.items():
    dole_probability = 1 - distribution.probability(upper={"vote": "Clinton"})
    print(f"Votes predicted from {source}: {((dole_probability > 0.5) == dole_mask).mean():.0%}")

# One held-out respondent, given only their vote, with their observed answers in red.
respondent_distribution = model.predict_dist(X_test[:1]).condition(Y_test[["vote"]][:1])
axes = cp.plots.pairs(respondent_distribution, Y_test[:1])
axes[0, 0].figure.savefig("election_pairs.png", dpi=80)
