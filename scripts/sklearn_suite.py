"""Run scikit-learn's own tests of LogisticRegression, as installed, on the adapter.

python scripts/sklearn_suite.py [PYTEST ARGUMENTS]    # a few minutes
"""

import re
import sys

import pytest
from sklearn import linear_model

from torchlogit.sklearn import LogisticClassifier

#: Tests that are not about the answer, by pattern, with what they are about instead.
NOT_ABOUT_ANSWERS = {
    r"max_iter|warm_start\[.*(True|False)-False-|cholesky_fallback": "stopping a solver early",
    r"check_solver_option|large_sparse_matrix.*(liblinear|sag)": "what one solver refuses",
    r"liblinear_(multiclass_raises|with_large_values)": "what one solver refuses",
    r"dual_random_state|dtype_match.*liblinear|test_logistic_cv\[": "liblinear's own rounding",
    r"callback": "a solver's iterations",
    r"deprecated|warns_with_n_jobs|l1ratio_incompatible|err_helpful": "arguments being retired",
    r"cv_multinomial_score": "a private function",
}


class Skips:
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            for pattern, subject in NOT_ABOUT_ANSWERS.items():
                if re.search(pattern, item.name):
                    item.add_marker(pytest.mark.skip(reason=f"about {subject}"))


if __name__ == "__main__":
    linear_model.LogisticRegression = LogisticClassifier
    arguments = ["--pyargs", "sklearn.linear_model.tests.test_logistic", "--quiet"]
    arguments += ["-o", "filterwarnings=", "-o", "addopts=", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*arguments, *sys.argv[1:]], [Skips()]))
