"""What a backtest settles: how much of the ridge regression and the network to add to smoothing, and the band."""

from dataclasses import dataclass, replace

import numpy as np

from jitnet.networks.network import Network
from jitnet.runs.forecasts import choices
from jitnet.runs.forecasts.forecaster import answers, forecast_metrics
from jitnet.runs.forecasts.network import Mixture, set_values
from jitnet.runs.forecasts.windows import Windows

_SHARES = np.linspace(0, 1, 11)
_BAND_SHARES = (0, 0.5, 1)
_FEWEST_SLOW_MOVERS, _MOST_DRIFT = 20, 0.3
_TRUSTED_DOUBT = 0.15  # at which the backtest and the smoothing have an equal say in the band's width


@dataclass(frozen=True)
class Backtest:
    """Forecasts from origins that nothing has trained on, in the windows' units.

    Attributes:
        is_final: For each origin and step, whether the smoothing is used alone: for slow movers and shut hours.
        smoothed: (origins, steps, 3), unless smoothing is off.
        linear: The ridge regression's (origins, steps), and `corrected` the network's, if there are any.
        sides: For each of the shares of the layers that is tried, how far the network's band reaches down and up.
    """

    windows: Windows
    origins: np.ndarray
    is_slow: np.ndarray
    is_final: np.ndarray
    smoothed: np.ndarray | None = None
    linear: np.ndarray | None = None
    corrected: np.ndarray | None = None
    sides: tuple[np.ndarray, ...] = ()

    def with_network(self, net: Network, has_layers: bool) -> "Backtest":
        def made(*shares: float) -> np.ndarray:
            set_values(net, shares=shares)
            return answers(net, self.windows, self.origins, only_lags=True)

        bands = [made(0, share) for share in (_BAND_SHARES if has_layers else (0,))]
        sides = tuple(np.abs(each[..., 1:] - each[..., :1]) for each in bands)
        return replace(self, linear=bands[0][..., 0], corrected=made(1, 0)[..., 0], sides=sides)

    def mixture(self) -> Mixture:
        """A share must gain more than chance would explain. Slow movers keep the smoothing, and have no say."""
        rows, mixture = np.flatnonzero(self._is_open), Mixture(learned=float(self.smoothed is None))
        if len(rows) and self.linear is not None and self.corrected is not None:
            y, doubt = self._open_targets(rows), choices.doubt(self.windows, self.origins[rows])
            linear, corrected = self.linear[rows], self.corrected[rows]
            mixture = mixture._replace(layers=_best_share(y - linear, y - corrected, doubt))
            if self.smoothed is not None:
                learned = linear + mixture.layers * (corrected - linear)
                mixture = mixture._replace(learned=_best_share(y - self.smoothed[rows, :, 0], y - learned, doubt))
        return self._with_band(mixture, rows)._replace(slow=self._slow_factor())

    def _slow_factor(self) -> float:
        """A slow mover's own few sales hardly show that its demand is fading, but those of many together do."""
        origins = self.origins[self.is_slow]
        owners = np.unique(self.windows.owners[origins], return_inverse=True)[1]
        if self.smoothed is None or owners.max(initial=0) < _FEWEST_SLOW_MOVERS:
            return 1.0
        y, made = (
            self.windows.in_own_units(each, origins)
            for each in (self.windows.y(origins), self.smoothed[self.is_slow, :, 0])
        )
        errors, total = np.bincount(owners, np.nansum(y - made, 1)), made[~np.isnan(y)].sum()
        # Of the common error, only as much counts as stands out from that which chance gives the series.
        kept = 1 - 4 * len(errors) * errors.var() / (errors.sum() ** 2 + 1e-30)
        return float(1 + max(kept, 0) * np.clip(errors.sum() / (total + 1e-30), -_MOST_DRIFT, _MOST_DRIFT))

    @property
    def _is_open(self) -> np.ndarray:
        """The origins whose forecast depends on the mixture."""
        return np.asarray(~self.is_final.all(1))

    def _open_targets(self, rows: np.ndarray) -> np.ndarray:
        return np.where(self.is_final[rows], np.nan, self.windows.y(self.origins[rows]))

    def _middle(self, mixture: Mixture) -> np.ndarray:
        middle = 0 if self.smoothed is None else (1 - mixture.learned) * self.smoothed[..., 0]
        if self.linear is not None and self.corrected is not None:
            middle = middle + mixture.learned * (self.linear + mixture.layers * (self.corrected - self.linear))
        return np.asarray(middle)

    def _sides(self, mixture: Mixture) -> np.ndarray:
        own = 0 if self.smoothed is None else np.abs(self.smoothed[..., 1:] - self.smoothed[..., :1])
        learned = self.sides[_BAND_SHARES.index(mixture.band_layers)] * mixture.reach if self.sides else 0
        return np.asarray(mixture.width * ((1 - mixture.band_learned) * own + mixture.band_learned * learned))

    def _with_band(self, mixture: Mixture, rows: np.ndarray) -> Mixture:
        """The band that holds 80% of these origins' values with the lowest pinball loss."""
        plain = mixture._replace(band_layers=0, reach=1, band_learned=float(self.smoothed is None), width=1)
        if not len(rows):
            return plain
        errors = self._open_targets(rows) - self._middle(mixture)[rows]
        doubt = choices.doubt(self.windows, self.origins[rows])

        def fitted(trial: Mixture) -> tuple[float, float]:
            """The loss, and the factor for both sides: in a short backtest, a lean to one side is mostly chance."""
            sides = self._sides(trial)[rows]
            is_telling = ~np.isnan(errors) & (sides.min(-1) > 1e-6)  # a window that never moved has no band
            beyond = errors[..., None] * (-1, 1)
            ratios = (beyond[is_telling] / sides[is_telling]).max(1)
            factor = float(max(0.01, np.quantile(ratios, 0.8))) if len(ratios) else 1.0
            return float(np.nansum(0.1 * factor * sides + np.maximum(beyond - factor * sides, 0))), factor

        trials = []
        if self.smoothed is not None:
            loss, width = fitted(plain)
            trials.append((loss, plain._replace(width=width)))
        for layers in _BAND_SHARES[: len(self.sides) if mixture.learned else 0]:
            own = plain._replace(band_layers=layers, band_learned=1)
            own = own._replace(reach=fitted(own)[1])
            for learned in (1,) if self.smoothed is None else (0.5, 1):
                loss, width = fitted(trial := own._replace(band_learned=learned))
                trials.append((loss * (1 + doubt * (layers + learned)), trial._replace(width=width)))
        best = min(trials)[1]
        if self.smoothed is None:
            return best
        # The smoothing's own width counts too, if the backtest is short or has far less history than the forecast.
        trust = self._share_of_history(rows) ** 2 / (1 + (doubt / _TRUSTED_DOUBT) ** 2)
        ratios = (self._sides(plain)[rows] + 1e-9) / (self._sides(best)[rows] + 1e-9)
        return best._replace(width=best.width * float(np.median(ratios)) ** ((1 - trust) * (1 - mixture.learned)))

    def _share_of_history(self, rows: np.ndarray) -> float:
        windows, origins = self.windows, self.origins[rows]
        then, now = (
            windows.history[each].clip(max=windows.inputs.window)
            for each in (origins, windows.ends[windows.owners[origins]])
        )
        return float(np.median(np.minimum(then / now, 1)))

    def forecasts(self, mixture: Mixture) -> np.ndarray:
        """(origins, steps, 3), as the whole model would give them."""
        middle = self._middle(mixture)[..., None]
        made = np.concatenate([middle, middle + self._sides(mixture) * (-1, 1)], -1)
        return made if self.smoothed is None else np.where(self.is_final[..., None], self.smoothed, made)

    def metrics(self, mixture: Mixture) -> dict[str, float]:
        """The coverage is that of the later origins, or of every other series, with a band that the rest have set."""
        windows, steps, owners = self.windows, self.windows.steps[self.origins], self.windows.owners[self.origins]
        first, last = np.full(len(windows.series), np.inf), np.zeros(len(windows.series))
        np.minimum.at(first, owners, steps)
        np.maximum.at(last, owners, steps)
        cuts = ((first + last + windows.inputs.steps) / 2)[owners]
        setting, scored = steps + windows.inputs.steps <= cuts, steps >= cuts
        if min(setting.mean(), scored.mean()) < 0.1:  # the forecasts overlap, so they are divided by series
            scored = np.isin(owners, np.unique(owners)[::2])
            setting = ~scored
        found = forecast_metrics(windows, self.origins, self.forecasts(mixture))
        apart = self.forecasts(self._with_band(mixture, np.flatnonzero(setting & self._is_open)))
        return found | {"coverage": forecast_metrics(windows, self.origins[scored], apart[scored])["coverage"]}

    def rivals(self) -> dict[str, np.ndarray]:
        inputs = self.windows.inputs
        past = self.windows.past(self.origins, inputs.season)
        made = {
            "baseline": np.repeat(past[:, -1:], inputs.steps, 1),
            "last_season": past[:, np.arange(inputs.steps) % inputs.season],
            "smoothing": None if self.smoothed is None else self.smoothed[..., 0],
            "linear": self.linear,
        }
        return {name: each for name, each in made.items() if each is not None}


def _best_share(errors: np.ndarray, other_errors: np.ndarray, doubt: float) -> float:
    """Of the other forecast, by absolute errors. It may not lose by squared ones."""
    mixed = errors + _SHARES[:, None, None] * (other_errors - errors)
    absolute, squared = (np.nanmean(np.abs(mixed) ** power, (1, 2)) for power in (1, 2))
    return float(_SHARES[np.argmin(np.where(squared <= squared[0], absolute * (1 + doubt * _SHARES), np.inf))])
