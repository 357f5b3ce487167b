"""From an outline to a diagram: the nodes, edges and clusters at one level of detail."""
