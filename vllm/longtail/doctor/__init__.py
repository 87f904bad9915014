"""Whether this machine, this torch and this wheel go together: see docs/doctor.md.

`gather` collects facts, `rules` turns them into findings, and `startup` stops an
engine on the fatal ones. `examination` adds the `steps` that run something, and
`step_rules` turns their failures into findings.
"""
