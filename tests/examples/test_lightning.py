"""The layer inside a LightningModule."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from examples.distributed import Fitter, errors, series

lightning = pytest.importorskip("lightning")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]  # Advice on workers and logging.


class Module(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.fitter = Fitter()

    def training_step(self, batch):
        return errors(self.fitter, *batch).mean()

    def validation_step(self, batch):
        self.log("error", errors(self.fitter, *batch).mean())

    def predict_step(self, batch):
        return self.fitter(*batch[:2])[0]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


@pytest.fixture
def loaders():
    """For training and for validation. Each ends in a smaller batch."""
    readings, quality, truth = series(60)
    tensors = readings.nan_to_num(1.5), quality, truth
    return [DataLoader(TensorDataset(*(x[part] for x in tensors)), 16) for part in (slice(40), slice(40, None))]


def trainer(epochs):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=epochs, logger=False, **quiet)


def test_fit_validate_and_predict(loaders):
    """The first solve, and so the trace, happens in Lightning's inference mode."""
    module, runner, held_out = Module(), trainer(5), loaders[1].dataset.tensors
    before = runner.validate(module, loaders[1], verbose=False)[0]["error"]
    runner.fit(module, *loaders)
    after = runner.validate(module, loaders[1], verbose=False)[0]["error"]
    assert after < 0.7 * before

    plain = Fitter()
    plain.load_state_dict(module.fitter.state_dict())
    assert after == pytest.approx(errors(plain, *held_out).mean().item(), rel=1e-4)
    torch.testing.assert_close(torch.cat(runner.predict(module, loaders[1])), plain(*held_out[:2])[0])


def test_resuming_equals_an_uninterrupted_run(loaders, tmp_path):
    whole, half, resumed = Module(), Module(), Module(seed=1)
    trainer(4).fit(whole, *loaders)
    interrupted = trainer(2)
    interrupted.fit(half, *loaders)
    interrupted.save_checkpoint(tmp_path / "half.ckpt")
    trainer(4).fit(resumed, *loaders, ckpt_path=tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert not torch.equal(half.fitter.offset, whole.fitter.offset)
