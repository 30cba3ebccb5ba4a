"""`amp.check` and `amp.calibrate`.

subject   a call, traced as its fp32 graph
stats     the summary of one array            taps      carrying summaries out of loops and backward passes
sites     the nodes that a policy rounds      bench     the fp32 run and the mixed run, with their taps
verdict   are the results close enough?       blame     which nodes are at fault
repair    the policy that cures them          report    what the user reads
"""
