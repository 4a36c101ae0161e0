"""The modules of the package import each other in one direction only."""

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("abreast", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # Sorting raises a CycleError, which names the modules of the circle.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("abreast.errors") < order.index("abreast.engine.engine")
