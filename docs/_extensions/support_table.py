"""The directive `support-tables`, which summarises the tables of the contract tests by kind of model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import pandas as pd
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

CONTRACT_DIRECTORY = Path(__file__).resolve().parents[2] / "tests" / "contracts"
#: For each column of the page, the models of the contract tests and their labels.
MODEL_GROUPS = {
    "IRT": {
        "irt_rasch": "Rasch",
        "irt": "2PL",
        "irt_3pl": "3PL",
        "irt_gpcm": "GPCM",
        "irt_grm": "GRM",
        "grsm": "GRSM",
        "sequential": "sequential",
        "nominal": "nominal",
        "irt_groups": "2PL with groups",
        "irt_predictors": "2PL with predictors",
        "irt_anchors": "2PL with anchors",
        "irt_survey": "2PL with a survey",
        "spline": "2PL with groups and a spline",
    },
    "Formulas": {
        "lltm": "LLTM",
        "dif_term": "2PL with a DIF term",
        "facets": "RSM with raters",
        "partial_invariance": "partially invariant 2PL",
        "multilevel": "multilevel 2PL with groups",
        "hierarchical": "hierarchical 2PL",
        "item_by_group": "Rasch with random item-by-group effects",
    },
    "Crossed": {"crossed": "crossed"},
    "Classes": {
        "mixture_rasch": "`MixtureRasch`",
        "latent_class": "`LatentClass`",
        "unconstrained_mixture": "`UnconstrainedMixtureRasch`",
    },
    "Dimensions": {
        "correlated": "correlated",
        "dimension_groups": "correlated with groups",
        "dimension_formula": "correlated with formulas",
        "cross_loadings": "cross-loadings",
        "higher-order": "higher-order",
        "bifactor": "bifactor",
        "nested": "nested",
        "testlet": "testlet with a predictor",
    },
    "Growth": {"longitudinal": "unrestricted with groups", "linear_growth": "linear with a predictor"},
    "Custom": {
        "custom_groups": "group means",
        "custom_dif": "shrunken DIF effects",
        "custom_person": "a mean by person",
        "custom_table": "tabulated curves",
    },
}
#: An analysis belongs to the first topic whose pattern it contains.
TOPICS = {
    "Results and saving": r"^Fit\.|^summarise_(effects|variances)|plot_effects|write_report|fit_many",
    "Simulation and PyMC": r"^Model\.|simulate|recovery",
    "Several abilities and growth": r"dimension|general_share|_slopes|_change$|_growth",
    "Latent classes and standards": r"class|Bookmark|cut_scores",
    "Scores": r"abilit(ies|y_draws)|plausible|reliability|information|score_table|wright",
    "Linking and equating": r"link|equate|reporting_scale|plot_difficulties",
    "Variance components": r"^variance_|_variance_|Variance|_effects|success",
    "Model error": r"bias|optimal_weights|project",
    "Checks and comparison": r"",
}


def format_calls(names: Iterable[str]) -> str:
    """Format row labels such as "abilities(wle)" as one link to the API reference for each function."""
    variants_by_target = defaultdict(list)
    for name in names:
        target, _, variant = name.removesuffix(")").partition("(")
        variants_by_target[target].append(variant or "default")
    links = []
    for target, variants in variants_by_target.items():
        module = "bayesirt.models" if target.startswith("Model.") else "bayesirt"
        suffix = "" if variants == ["default"] else f" ({', '.join(variants)})"
        links.append(f"{{py:obj}}`{target} <{module}.{target}>`{suffix}")
    return ", ".join(links)


def format_methods(names: Iterable[str]) -> str:
    return ", ".join(f'`"{name}"`' for name in names)


def format_table(table: pd.DataFrame, heading: str, format_labels: Callable[[Iterable[str]], str]) -> str:
    """Return a Markdown table and its notes, in which rows with the same values are merged."""
    notes: list[str] = []

    def format_cell(row: pd.Series, models: dict[str, str]) -> str:
        supported = [label for name, label in models.items() if row[name] == "yes"]
        unsupported = [label for label in models.values() if label not in supported]
        if not (supported and unsupported):
            return "✓" if supported else "–"
        is_exception = len(unsupported) < len(supported)
        note = f"Except: {', '.join(unsupported)}." if is_exception else f"Only: {', '.join(supported)}."
        if note not in notes:
            notes.append(note)
        return f"(✓)<sup>{notes.index(note) + 1}</sup>"

    lines = [f"|{heading}|{'|'.join(MODEL_GROUPS)}|", "|-|" + ":-:|" * len(MODEL_GROUPS)]
    for _, rows in table.groupby(list(table.columns), sort=False):
        cells = [format_cell(rows.iloc[0], models) for models in MODEL_GROUPS.values()]
        lines.append(f"|{format_labels(rows.index)}|{'|'.join(cells)}|")
    return "\n".join([*lines, "", *(f"{number}. {note}" for number, note in enumerate(notes, 1))])


class SupportTables(SphinxDirective):
    def read_table(self, filename: str) -> pd.DataFrame:
        self.env.note_dependency(path := CONTRACT_DIRECTORY / filename)
        table = pd.read_csv(path, index_col=0)
        if mismatches := set(table.columns) ^ {name for models in MODEL_GROUPS.values() for name in models}:
            raise self.error(f"MODEL_GROUPS and {filename} differ in the models {sorted(mismatches)}.")
        return table

    def run(self) -> list[nodes.Node]:
        methods, analyses = self.read_table("methods.csv"), self.read_table("support.csv")
        tables = {"Methods": format_table(methods, "Method", format_methods)}
        names = analyses.index.to_series()
        topics = names.map(lambda name: next(t for t, pattern in TOPICS.items() if re.search(pattern, name)))
        for topic in TOPICS:
            tables[topic] = format_table(analyses[topics == topic], "Call", format_calls)
        sections = []
        for title, markdown in tables.items():
            section = nodes.section(ids=[nodes.make_id(title)], classes=["support"])
            section += [nodes.title(text=title), *self.parse_text_to_nodes(markdown)]
            sections.append(section)
        return sections


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("support-tables", SupportTables)
    return {"parallel_read_safe": True}
