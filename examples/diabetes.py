"""Predict six serum measurements together from age, sex, BMI and blood pressure.

The data are those of Efron, Hastie, Johnstone & Tibshirani (2004), as bundled with scikit-learn.
"""

import arviz as az
import matplotlib.pyplot as plt
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import copula_ppl as cp

SERUM_NAMES = {
    "s1": "cholesterol",
    "s2": "LDL",
    "s3": "HDL",
    "s4": "chol/HDL",
    "s5": "log triglycerides",
    "s6": "glucose",
}

data = load_diabetes(as_frame=True, scaled=False).data.rename(columns=SERUM_NAMES)
X = data[["age", "sex", "bmi", "bp"]]
Y = data[list(SERUM_NAMES.values())]
X_train, X_test, Y_train, Y_test = train_test_split(X, Y, random_state=0)

model = cp.MultiTaskCopula(cp.Linear(), random_state=0).fit(X_train, Y_train)
print(az.summary(model.to_arviz(), var_names=["coef"], kind="stats").to_string())

joint = model.predict_dist(X_test)
improvement = joint.log_prob(Y_test) - joint.marginal_log_prob(Y_test).sum(axis=1)
standard_error = improvement.std(ddof=1) / len(improvement) ** 0.5
print(
    f"\nHeld-out gain over independent outputs: {improvement.mean():.2f} nats per patient",
    f"(standard error {standard_error:.2f})",
)

draws = model.predict_dist(X_test[:1]).sample(1000, random_state=0)[:, 0]
figure, axes = plt.subplots(1, 3, figsize=(11, 3.8), layout="constrained")
for ax, (x_task, y_task) in zip(axes, [(0, 1), (2, 3), (4, 5)], strict=True):
    ax.scatter(draws[:, x_task], draws[:, y_task], s=6, alpha=0.4, label="joint samples")
    ax.scatter(*Y_test.iloc[0, [x_task, y_task]], color="crimson", marker="*", s=160, label="measured")
    ax.set(xlabel=Y.columns[x_task], ylabel=Y.columns[y_task])
axes[0].legend()
figure.suptitle("The joint prediction for one held-out patient")
figure.savefig("diabetes.png", dpi=110)
print("Saved diabetes.png")
