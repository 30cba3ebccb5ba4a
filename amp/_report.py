class Report:
    def __init__(self, r): self.r = r
