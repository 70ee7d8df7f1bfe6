"""A user's step. The models in `stored/` refer to it by this address."""

import slimgrad


class Score(slimgrad.steps.Eval):
    def forward(self, module, sample):
        return (self.criterion(module(sample.to(self.device))),)
