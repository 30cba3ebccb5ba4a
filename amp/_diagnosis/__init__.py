"""`amp.check` and `amp.calibrate`.

subject    a call, traced as its fp32 graph       programs   the fp32 run and the mixed run, with their taps
stats      the summary of one array               taps       carrying summaries out of loops and gradients
sites      the nodes that a policy rounds         kinks      where rounding may flip a gradient
scales     the usable loss scales                 verdict    are the results close enough?
blame      which nodes are at fault               examine    all of the above, for one policy on one batch
loops      do while loops take as many trips?     dataflow   what a value depends on
repair     the policy that cures the faults       findings   the report, and `wording` its text
derivatives   the rules of custom derivatives, and the products in them
"""
