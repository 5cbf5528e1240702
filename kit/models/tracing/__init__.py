"""`trace_shapes`: each layer's shapes, without computing."""
