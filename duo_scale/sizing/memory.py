"""The most bytes of tensors that a worker holds, counted from the uncompiled code.

Compiled code keeps fewer, but a run goes on uncompiled when the compiler fails, and must still fit.
"""

from dataclasses import asdict, dataclass, replace

from duo_scale.config.recipe import QUOTED
from duo_scale.diffusion.latents import DENSE_CHUNK
from duo_scale.models.head import CHUNK_ELEMENTS
from duo_scale.recipes.components import is_pretrained
from duo_scale.sizing.workload import FLOAT_BYTES, Workload
from duo_scale.training.batches import Share

# Ids, noise, levels and losses: a few dozen 8-byte numbers a token.
_BOOKKEEPING = 256
# For each rival of the sparse curriculum: what lasts until the backward pass, and what its sort adds.
_RIVAL_KEPT = 28
_RIVAL_SORTED = 48
# How many float32 copies of a chunk of logits a loss holds at once.
_TRAINING_COPIES = 5
_SCORING_COPIES = 3
# Whole weights and gradients may take this share of a worker's memory. Beyond it they are freed as they go.
_MOST_KEPT_SHARE = 0.25
# What a worker is taken to have where its memory is not known, as on a CPU.
_ASSUMED_USABLE_BYTES = 32 * 10**9


@dataclass(frozen=True)
class Footprint:
    """The bytes that a worker holds at its fullest moment."""

    state: int = 0  # this worker's shards
    networks: int = 0  # gathered or cast copies of the weights and of their average, and whole teachers
    gradients: int = 0
    activations: int = 0
    working: int = 0  # what one operation needs and then frees

    @property
    def total(self) -> int:
        return sum(asdict(self).values())


def _number_bytes(work: Workload) -> int:
    """Returns the bytes of a number that is multiplied."""
    return 2 if work.precision == "bfloat16" else FLOAT_BYTES


def _whole_network(work: Workload, shards: int = 1) -> int:
    """Returns the bytes of a gathered network, with the padding that so many shards need."""
    embeddings, *others = (unit.shard(shards) * shards for unit in work.units)
    return FLOAT_BYTES * embeddings + _number_bytes(work) * sum(others)


def frees_gathered(work: Workload, distilling: bool) -> bool:
    """Says whether the network is too large for sharded workers to keep it gathered through a step.

    Training asks this too, so it lays its weights out as they were planned.
    """
    if work.layout.workers == 1:
        return False
    trained_networks = work.trained_networks(distilling)
    # The EMA is gathered too, and so are the teachers.
    copies = trained_networks + 1 + work.held_teachers(distilling)
    kept = copies * _whole_network(work) + trained_networks * FLOAT_BYTES * work.trained_parameters
    usable = _ASSUMED_USABLE_BYTES if work.usable_bytes is None else work.usable_bytes
    return kept > _MOST_KEPT_SHARE * usable


def state_bytes(work: Workload, distilling: bool = False) -> int:
    """Returns the bytes of a worker's shards of the weights, the EMA and the optimisers' state."""
    shards = work.layout.shards
    update = work.update(distilling)
    all_weights = sum(unit.shard(shards) for unit in work.units)
    trained = sum(unit.trained.shard(shards) for unit in work.units)
    optimizer = update.sharded_state * trained // max(1, work.trained_parameters) + update.whole_state
    if work.layout.workers > 1:
        # What the optimiser gets whole also has a whole copy and a whole gradient.
        optimizer += 2 * update.whole_weights
    numbers = all_weights - trained + work.trained_networks(distilling) * (trained + optimizer)
    if work.settings(distilling).ema:
        numbers += trained
    total = FLOAT_BYTES * numbers
    if frees_gathered(work, distilling):
        total += work.held_teachers(distilling) * _whole_network(work, shards) // shards
    return total


def _network_copies(work: Workload, distilling: bool) -> int:
    """Returns the bytes of the copies of weights that last through a step."""
    copies = work.trained_networks(distilling)
    has_teacher = work.has_frozen_teacher(distilling)
    teaches_itself = distilling and not has_teacher
    # A validation leaves the EMA gathered until the next step ends, unless it shares the model's weights.
    has_own_average = work.settings(distilling).ema > 0 and work.trained_parameters == work.parameters
    if has_own_average or teaches_itself:
        copies += 1
    embeddings = work.units[0]
    if frees_gathered(work, distilling):
        # Only what lies outside the units stays gathered, and of the first teacher nothing does.
        return (copies + 1 if has_teacher else copies) * FLOAT_BYTES * embeddings.parameters
    if work.layout.workers > 1:
        one_copy = _whole_network(work, work.layout.shards)
    elif work.precision == "float32":
        one_copy = 0
    else:
        one_copy = _number_bytes(work) * (work.parameters - embeddings.parameters)
    return copies * one_copy + work.held_teachers(distilling) * _whole_network(work)


def _tokens_per_chunk(work: Workload) -> int:
    fitting = max(1, CHUNK_ELEMENTS[work.device] // work.padded_vocabulary)
    return 1 << (fitting.bit_length() - 1)


class _Step:
    """The sizes of one micro-batch's tensors, and the moments of a step at which the most may be alive."""

    def __init__(self, work: Workload, rows: int, micro_batches: int, distilling: bool) -> None:
        self._work = work
        self._distilling = distilling
        self._accumulates = micro_batches > 1
        self._networks = work.trained_networks(distilling)
        self._number = _number_bytes(work)
        self._tokens = rows * work.length
        self._stream = rows * work.tokens_read * work.network.width
        self._output = work.padded_vocabulary * (work.network.width + 1)
        self._trained_output = self._output if work.network.output_layer.linear.weight.requires_grad else 0
        self._rivals = self._tokens * (2 if distilling else work.largest_top_k + 1)
        self._latents = self._tokens * _BOOKKEEPING + self._rivals * _RIVAL_KEPT

        block = rows * work.network.activation_bytes(work.tokens_read, self._number, work.device)
        block_kept = FLOAT_BYTES * self._stream if work.recipe.resources.activation_checkpointing else block
        # All the trained networks run forwards before any runs backwards.
        self._activations = self._networks * len(work.network.units()) * block_kept
        # A block's backward pass remakes what was not kept, and holds the gradients of a few streams.
        self._in_block = block - block_kept + (FLOAT_BYTES + 4 * self._number) * self._stream

    def moments(self) -> list[Footprint]:
        work = self._work
        state = state_bytes(work, self._distilling)
        networks = _network_copies(work, self._distilling)
        if work.layout.workers == 1:
            parts = self._unsharded()
        elif frees_gathered(work, self._distilling):
            parts = self._sharded_and_freed()
        else:
            parts = self._sharded_and_kept()
        return [Footprint(state, networks, *part) for part in parts]

    # The next three return the gradients, the activations and the working space of each moment: in the
    # loss, in the backward passes of the last block and of the first, and in that of the embeddings.

    def _unsharded(self) -> list[tuple[int, int, int]]:
        embeddings, *blocks, output_layer = (unit.trained.parameters for unit in self._work.units)
        whole = self._networks * FLOAT_BYTES * self._work.trained_parameters
        waiting = whole if self._accumulates else 0
        kept = self._latents + self._activations
        one_block = self._activations // self._networks // max(1, len(self._work.network.units()))
        # Gradients are added up a tensor at a time, and none is as large as half a block.
        largest = sum(blocks) // max(1, 2 * len(self._work.network.units()))
        in_block = self._in_block + self._number * largest + self._tied_gradient()
        in_embedding = self._in_embedding() + self._tied_gradient()
        if self._accumulates:
            in_embedding += FLOAT_BYTES * embeddings
        return [
            (waiting, kept + self._head(), self._in_loss()),
            (waiting or FLOAT_BYTES * output_layer, kept, in_block),
            (waiting or whole - FLOAT_BYTES * embeddings, self._latents + one_block, in_block),
            (whole, self._latents, in_embedding),
        ]

    def _sharded_and_kept(self) -> list[tuple[int, int, int]]:
        embeddings, *blocks, output_layer = (unit.trained.parameters for unit in self._work.units)
        shards = self._work.layout.shards
        largest = max(blocks, default=0)
        previous = max(output_layer, largest) if len(blocks) > 1 else output_layer
        # Gradients are reduced once a step, so between micro-batches they lie whole, in float32.
        whole = self._networks * FLOAT_BYTES * self._work.trained_parameters
        waiting = whole if self._accumulates else 0
        kept = self._latents + self._activations
        # A group is reduced once its own activations are gone.
        earlier = self._latents + self._activations * max(0, len(blocks) - 1) // max(1, len(blocks))
        tied = self._tied_gradient()
        in_block = self._in_block + self._number * largest + FLOAT_BYTES * previous + tied
        in_embedding = _reducing(embeddings, largest) + self._in_embedding()
        return [
            (waiting, kept + self._head(), self._in_loss()),
            (waiting or FLOAT_BYTES * output_layer // shards, kept, in_block),
            (waiting or whole // shards, earlier, _reducing(largest, previous) + tied),
            (waiting or whole // shards, self._latents, in_embedding),
        ]

    def _sharded_and_freed(self) -> list[tuple[int, int, int]]:
        embeddings, *blocks, output_layer = (unit.trained.parameters for unit in self._work.units)
        shards = self._work.layout.shards
        largest = max(blocks, default=0)
        reduced = self._networks * FLOAT_BYTES * self._work.trained_parameters // shards
        waiting = reduced if self._accumulates else 0
        kept = self._latents + self._activations
        one_group = self._activations // self._networks // max(1, len(blocks))
        gathered = self._number * max(unit.parameters for unit in self._work.units[1:])

        def in_group(trained: int, previous: int) -> int:
            """The next group is gathered ahead, while this one runs and then while it is reduced."""
            running = 2 * gathered + self._in_block + self._number * trained + FLOAT_BYTES * previous
            reducing = gathered + (self._number + FLOAT_BYTES) * trained + FLOAT_BYTES * trained // shards
            # Forwards, the buffer of the group before outlasts the gathering of this one.
            return max(running, reducing, 3 * gathered) + self._tied_gradient()

        in_embedding = _reducing(embeddings, largest) + self._in_embedding()
        return [
            (waiting, kept + self._head(), self._in_loss()),
            (waiting, kept, max(in_group(output_layer, 0), in_group(largest, max(output_layer, largest)))),
            (reduced, self._latents + one_group, in_group(largest, largest)),
            (reduced, self._latents, in_embedding),
        ]

    def _tied_gradient(self) -> int:
        """Counts the output layer's gradient of tied weights, which waits for that of the embeddings."""
        return FLOAT_BYTES * self._trained_output if self._work.has_tied_output else 0

    def _head(self) -> int:
        """Counts the last norm and the padded copy of the output layer, and those of a teacher."""
        own = (2 * FLOAT_BYTES + self._number) * self._stream + self._number * self._output
        total = self._networks * own
        if self._distilling:
            total += self._number * self._stream
            # A whole teacher has padded its output layer for good.
            if not self._work.has_frozen_teacher(True) or frees_gathered(self._work, True):
                total += self._number * self._output
        return total

    def _in_loss(self) -> int:
        chunk = min(self._tokens, _tokens_per_chunk(self._work))
        logits = chunk * self._work.padded_vocabulary
        is_narrow = self._number < FLOAT_BYTES
        wide_copies = _TRAINING_COPIES
        # A distiller's loss may read the logits of the teacher and of every trained network.
        networks_read = self._networks + 1 if self._distilling else 1
        # In the network's type there are those logits, and the gradient of the chunk before.
        narrow_copies = networks_read
        if self._tokens > chunk:
            narrow_copies += 1
        if self._distilling and is_narrow:
            # All the networks' logits are widened.
            wide_copies += networks_read
        head_numbers = self._trained_output + self._stream
        head_gradients = self._networks * FLOAT_BYTES * head_numbers
        during = head_gradients + logits * (FLOAT_BYTES * wide_copies + self._number * narrow_copies)
        # Adding a chunk's gradient to the sum, or handing the sum on, takes a copy in each type.
        after = head_gradients + FLOAT_BYTES * head_numbers + 2 * self._number * logits
        if is_narrow:
            after += self._number * head_numbers
        return max(during, after)

    def _in_embedding(self) -> int:
        total = 2 * FLOAT_BYTES * self._stream + self._rivals * _RIVAL_SORTED
        if self._work.dense_steps and not self._distilling:
            total += _dense_softmax(self._work)
        return total


def _reducing(unit: int, previous: int) -> int:
    """Counts a unit's fresh gradient, the buffer that it is reduced from, and the previous unit's buffer."""
    return FLOAT_BYTES * (2 * unit + previous)


def _dense_softmax(work: Workload) -> int:
    """Counts a piece of a row's noise and its softmax, beside the softmax of the piece before."""
    tokens = min(work.length, max(1, DENSE_CHUNK // work.vocabulary))
    return 3 * FLOAT_BYTES * tokens * work.vocabulary


def training(work: Workload, rows: int, micro_batches: int, distilling: bool = False) -> Footprint:
    """Returns the peak of a step of `micro_batches` passes over `rows` rows, just after a validation."""
    return max(_Step(work, rows, micro_batches, distilling).moments(), key=lambda moment: moment.total)


def training_share(work: Workload, distilling: bool) -> Share:
    """Returns the first worker's micro-batches: of the recipe's size, or else the largest that fit."""
    recipe = work.recipe
    usable = work.usable_bytes
    workers = work.layout.workers
    batch = work.batch(distilling)
    share = Share.of(batch, 0, workers, work.rows_at_once)
    if usable is None or recipe.resources.micro_batch:
        return share
    # What other code keeps has not been counted, so its micro-batches may shrink but not grow.
    if not (recipe.weight_plugins or recipe.objective.kind in QUOTED or is_pretrained(recipe)):
        share = Share.of(batch, 0, workers, batch)
    while (
        share.micro_rows > 1
        and training(work, share.micro_rows, share.micro_batches, distilling).total > usable
    ):
        share = Share.of(batch, 0, workers, share.micro_rows - 1)
    return share


def scoring(work: Workload, rows: int) -> Footprint:
    tokens = rows * work.length
    number = _number_bytes(work)
    chunk = min(tokens, _tokens_per_chunk(work))
    # Logits in float32 need no widened copy.
    wide_copies = _SCORING_COPIES if number < FLOAT_BYTES else _SCORING_COPIES - 1
    narrow_copies = 2 if tokens > chunk else 1
    per_logit = FLOAT_BYTES * wide_copies + number * narrow_copies
    return _inference(work, rows, chunk * work.padded_vocabulary * per_logit)


def sampling(work: Workload, rows: int) -> Footprint:
    tokens = rows * work.length
    chunk = max(1, _tokens_per_chunk(work) // 2)
    # Half a chunk of logits has a float64 copy and its softmax, beside the softmax of the half before.
    double_copies = 3 if tokens > chunk else 2
    per_logit = _number_bytes(work) + 8 * double_copies
    footprint = _inference(work, rows, min(tokens, chunk) * work.padded_vocabulary * per_logit)
    if not work.network.block_layout:
        return footprint
    # Every layer caches keys and values. Heads that share theirs need less.
    cached = 2 * len(work.network.units()) * tokens * work.network.width * _number_bytes(work)
    return replace(footprint, activations=footprint.activations + cached)


def _inference(work: Workload, rows: int, logits: int) -> Footprint:
    tokens = rows * work.length
    stream = rows * work.tokens_read * work.network.width
    number = _number_bytes(work)
    held = number * stream + tokens * _BOOKKEEPING
    # A block without gradients is fullest inside its MLP.
    in_block = stream * (2 * FLOAT_BYTES + 10 * number) + tokens * _BOOKKEEPING
    # The sampler still holds one call's output while it makes the next.
    working = max(logits, in_block, held + 3 * FLOAT_BYTES * stream)
    networks = _whole_network(work)
    if work.has_tied_output and number < FLOAT_BYTES:
        # The output layer has its own copy of the embeddings, in the type that it multiplies in.
        networks += number * work.padded_vocabulary * work.network.width
    return Footprint(networks=networks, activations=held, working=working)
