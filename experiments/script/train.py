"""Gradient boosting on scikit-learn's breast cancer data. This script knows nothing of tunekit."""

import argparse

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

TREES_PER_EPOCH = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--subsample", type=float, default=1.0)
    parser.add_argument("--all-features", action="store_true", help="consider every feature at each split")
    options = parser.parse_args()

    features, labels = load_breast_cancer(return_X_y=True)
    x_train, x_val, y_train, y_val = train_test_split(features, labels, stratify=labels, random_state=0)
    model = GradientBoostingClassifier(
        learning_rate=options.lr,
        max_depth=options.depth,
        subsample=options.subsample,
        max_features=None if options.all_features else "sqrt",
        random_state=options.seed,
        warm_start=True,
    )
    for epoch in range(1, options.epochs + 1):
        model.set_params(n_estimators=epoch * TREES_PER_EPOCH).fit(x_train, y_train)
        loss = log_loss(y_val, model.predict_proba(x_val))
        print(f"epoch {epoch}: val_loss={loss:.5f} val_accuracy={model.score(x_val, y_val):.4f}")


if __name__ == "__main__":
    main()
