"""The methods that show what a fitted estimator has learned."""

from knn_fast._model.state import StateOwner
lazy from knn_fast._model.column_report import ColumnReport, describe_columns
lazy from knn_fast._model.summary import format_model_html


class InspectionMixin(StateOwner):
    """`describe_columns` and the notebook view."""

    def describe_columns(self) -> ColumnReport:
        """Report how the model uses each column of its training table.

        Returns
        -------
        ColumnReport
            Each column's type, range or category count, missing count, scaling and weight, or why it is ignored.
            Print it, index it by name, or call its ``to_frame()``.
        """
        return describe_columns(self._get_state())

    def _get_displayed_settings(self) -> dict[str, object]:
        """Return the query-time settings that the notebook view shows, by name. The estimator is fitted."""
        return {}

    def _repr_html_(self) -> str | None:
        """None, before `fit`, makes a notebook fall back to `repr`."""
        if self._fitted is None:
            return None
        return format_model_html(type(self).__name__, self._fitted, self._get_displayed_settings())
