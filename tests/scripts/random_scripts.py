"""Writes the source of a training script from a seed.

Each script is `TEMPLATE` with a few habits of real training code mixed in. A habit is a function that adds
lines to some of the template's places. Whoever runs the script provides `optimize` and `observe`.
"""

import random
import re
import textwrap
from collections import defaultdict

TEMPLATE = """\
import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0), random.seed(0), np.random.seed(0)
data = torch.Generator().manual_seed(1)
seen, kept, progress = {}, {}, {"steps": 0}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.head = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.side = nn.Linear(5, 2)
        $members

    def forward(self, x):
        $inputs
        h = self.stem(x).tanh()
        $layers
        features = self.body(h).tanh()
        $after_features
        return features, self.head(features.mean(1)), self.side(x).sin()

def forward(x, y):
    features, logits, aside = model(x)
    loss = F.cross_entropy(logits, y)
    $loss
    return loss, features, logits, aside

def step(x, y, progress):
    $before_forward
    loss, features, logits, aside = forward(x, y)
    result = loss.detach()
    $before_backward
    $backward
    $before_update
    $update
    $after_update
    return result

model = Net()
$optimizer
$set_up
$route
for call in range($calls):
    rows, progress["call"] = 6, call
    $flags
    x, y = torch.randn(rows, 4, 5, generator=data), torch.randint(3, (rows,), generator=data)
    $before_call
    $call
    $after_call
    observe(globals())
"""
ROUTES = {
    "model": "optimize(model)",
    "function": "forward = optimize(forward)",
    "step": "step = optimize(step)",
}
# An adaptive update with a tiny `eps` turns the rounding of a zero gradient into a whole step.
OPTIMIZERS = [
    "SGD({}, {})",
    "SGD({}, {}, momentum=0.5, weight_decay=0.01)",
    "AdamW({}, {} / 5, eps=1e-2)",
    "Adam({}, {} / 5, eps=1e-2, fused=True)",
]
HABITS = defaultdict(list)  # by kind


def habit(kind):
    return lambda function: HABITS[kind].append(function) or function


class Script:
    """The seed chooses the kind of habit that it is about. A third of the scripts keep to that one."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.places, self.names = defaultdict(list), 0
        main_kind, routes, main_habit = _theme_of(seed)
        self.route = rng.choice(routes)
        self.backend = rng.choice(["cpp", "cpp", "cpp", "auto"])
        self.dtype = rng.choice(["float32", "float64"])
        self.calls, self.rate = rng.choice([12, 12, 14, 18]), "0.1"
        self.add(backward="loss.backward()", update="optimizer.step()", call="result = step(x, y, progress)")
        self.add(before_forward="optimizer.zero_grad()", route=ROUTES[self.route])

        self.kinds = [main_kind, *rng.sample(sorted(HABITS.keys() - {main_kind}), rng.choice([0, 1, 3]))]
        others = ([each for each in HABITS[kind] if each is not main_habit] for kind in self.kinds)
        self.habits = [main_habit, *map(rng.choice, others)]
        for each in self.habits:
            each(self)
        self.add(
            optimizer=f"optimizer = optim.{rng.choice(OPTIMIZERS).format('model.parameters()', self.rate)}"
        )

    @property
    def source(self):
        def filled(match):
            return "".join(textwrap.indent(lines, match[1]) + "\n" for lines in self.places[match[2]])

        return re.sub(r"^( *)\$(\w+)\n", filled, TEMPLATE.replace("$calls", str(self.calls)), flags=re.M)

    def add(self, when=None, **places):
        """With `when`, the lines run only in the calls in which that holds."""
        for place, lines in places.items():
            lines = textwrap.dedent(lines).strip()
            self.places[place].append(f"if {when}:\n{textwrap.indent(lines, '    ')}" if when else lines)

    def wrap(self, place, outer):
        """Puts what the place has so far where `outer` has `...`."""
        inner = textwrap.indent("\n".join(self.places[place]), "    ")
        self.places[place] = [textwrap.dedent(outer).strip().replace("    ...", inner)]

    def pick(self, *choices):
        return self.random.choice(choices)

    def name(self, stem):
        self.names += 1
        return f"{stem}_{self.names}"

    def member(self, expression):
        name = f"self.{self.name('layer')}"
        self.add(members=f"{name} = {expression}")
        return name

    def once(self):
        """A condition for one call, late enough for every shortcut to have been taken."""
        return self._flag(f"call == {self.random.randint(7, 10)}")

    def sometimes(self):
        """A condition for some calls, or None for all."""
        rule = self.pick(None, "call >= 8", "call == 9", "call % 4 == 3", "call < 5")
        return rule and self._flag(rule)

    def _flag(self, rule):
        name = self.name("due")
        self.add(flags=f"{name} = {rule}")
        return name


# Random numbers


@habit("draws")
def dropout(script):
    p = script.pick(0.1, 0.25, 0.5)
    script.add(
        layers=script.pick(
            f"h = F.dropout(h, {p}, self.training)",
            f"h = F.dropout(h * 2, {p}, self.training, inplace=True)",
            f"h = F.dropout(h.permute(2, 0, 1), {p}, self.training).permute(1, 2, 0)",
            f"h = h + F.dropout(h[..., ::2], {p}, self.training).repeat(1, 1, 2)",
            f"h = h + F.dropout(h[:, :1].expand_as(h), {p}, self.training)",
            f"h = F.{script.pick('dropout1d', 'alpha_dropout')}(h, {p}, self.training)",
        )
    )


@habit("draws")
def dropout_in_attention(script):
    script.dtype = script.pick("float32", script.dtype)  # our routines take no fp64
    if script.pick(True, False):
        layer = script.member("nn.MultiheadAttention(8, 2, dropout=0.25, batch_first=True)")
        return script.add(layers=f"h = h + {layer}(h, h, h, need_weights={script.pick(True, False)})[0]")
    settings = f"dropout_p=0.25 * self.training, is_causal={script.pick(True, False)}"
    script.add(
        layers=f"""
        q = h.unflatten(2, (2, 4)).transpose(1, 2)
        h = F.scaled_dot_product_attention(q, q.cos(), q, {settings}).transpose(1, 2).flatten(2)
        """
    )


@habit("draws")
def dropout_in_a_recurrent_layer(script):
    script.dtype = script.pick("float32", "float32", script.dtype)
    sizes = script.pick("8, 8, 2", "8, 4, 2, bidirectional=True")
    layer = script.member(f"nn.{script.pick('RNN', 'GRU', 'LSTM')}({sizes}, dropout=0.25, batch_first=True)")
    script.add(layers=f"h = {layer}(h)[0]")


@habit("draws")
def dropout_in_a_checkpoint(script):
    block = script.member("nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.25), nn.Tanh())")
    script.add(layers=f"h = checkpoint({block}, h, use_reentrant=False)")


@habit("draws")
def noise(script):
    script.add(
        layers=script.pick(
            "h = h + 0.1 * torch.randn_like(h)",
            "h = h + 0.1 * torch.randn(8)",
            "h = h * (torch.rand(len(h), 1, 1) < 0.8)",
            "h = h * h.new_empty(len(h), 1, 1).bernoulli_(0.8)",
            "h = h * torch.bernoulli(torch.full_like(h, 0.7))",
            "h = h * torch.empty_like(h.mT).uniform_(0.5, 1.5).mT",
            "h = h + torch.randint(3, (8,)) / 4",
            "h = h[:, :, torch.randperm(8)]",
            "h = h + F.gumbel_softmax(h)",
            "h = h + 0.1 * torch.randn(h.shape, generator=data)",
            "torch.rand(3)",
        )
    )


@habit("draws")
def reseeding(script):
    dropout(script)
    place, seed = script.pick(("before_call", "call // 2"), ("before_forward", "5"), ("before_backward", "5"))
    script.add(script.sometimes(), **{place: f"torch.manual_seed({seed})"})


@habit("draws")
def two_passes_from_one_state(script):
    """As a cached loss or a hand-written checkpoint makes them."""
    dropout(script)
    restored = """
        state = torch.get_rng_state()
        with torch.no_grad():
            seen["first pass"] = model(x)[1]
        torch.set_rng_state(state)
    """
    forked = """
        with torch.random.fork_rng():
            seen["first pass"] = model(x)[1].detach()
    """
    script.add(
        script.sometimes(), **{script.pick("before_forward", "before_call"): script.pick(restored, forked)}
    )


@habit("draws")
def resuming(script):
    dropout(script)
    script.add("call == 3", after_call="early_state = torch.get_rng_state()")
    script.add(script.once(), before_call="torch.set_rng_state(early_state)")


# Results that feed other results, or that are differentiated in turn


def activation(script):
    """One that feeds the loss: a result of the model's, or what a hook or the model has kept."""
    name = script.name("kept")
    match script.pick("features", "features", "logits", "hook", "attribute"):
        case "hook":
            hook = f"lambda _module, _inputs, output: kept.update({name}=output)"
            script.add(set_up=f"model.{script.pick('stem', 'body')}.register_forward_hook({hook})")
            return f"kept['{name}']"
        case "attribute":
            script.add(after_features=f"self.{name} = h")
            return f"model.{name}"
        case result:
            return result


@habit("activations")
def gradient_by_an_activation(script):
    gradient = f"torch.autograd.grad(loss, {activation(script)}, retain_graph=True)[0]"
    script.add(script.sometimes(), before_backward=f"seen['gradient'] = {gradient}")


@habit("activations")
def retained_gradient(script):
    tensor = activation(script)
    lines = {"before_backward": f"{tensor}.retain_grad()", "before_update": f"seen['kept'] = {tensor}.grad"}
    script.add(script.sometimes(), **lines)


@habit("activations")
def hook_on_an_activation(script):
    hook = script.pick(
        "torch.neg", "lambda grad: grad * 0.5", "lambda grad: seen.update(hooked=grad.clone())"
    )
    script.add(script.sometimes(), before_backward=f"{activation(script)}.register_hook({hook})")


@habit("activations")
def backward_for_each_head(script):
    place = script.pick("before_backward", "before_update")
    script.add(script.sometimes(), **{place: "aside.square().mean().backward()"})


@habit("activations")
def loss_on_an_activation(script):
    term = f"{activation(script)}.square().mean()"
    line = script.pick(f"loss = loss + {term}", f"{term}.backward(retain_graph=True)")
    script.add(script.sometimes(), before_backward=line)


@habit("activations")
def gradient_penalty(script):
    source = script.pick(activation(script), "model.stem.weight", "x")
    if source == "x":
        script.add(before_call="x.requires_grad_()")
    script.add(
        script.sometimes(),
        before_backward=f"""
        (slope,) = torch.autograd.grad(loss, {source}, create_graph=True)
        loss = loss + slope.square().sum()
        """,
    )


# Hooks


@habit("hooks")
def hook_that_comes_and_goes(script):
    registration = script.pick(
        "model.body.register_forward_hook(lambda _module, _inputs, output: output * 0.5)",
        "model.head.register_forward_pre_hook(lambda _module, inputs: inputs[0] + 1)",
        "model.body.register_full_backward_hook(lambda _module, grads, _: (grads[0] * 2,))",
        "model.body.weight.register_hook(lambda grad: grad * 0.5)",
        "model.body.bias.register_post_accumulate_grad_hook(lambda p: seen.update(bias=p.grad.clone()))",
        "optimizer.register_step_post_hook(lambda *_: seen.update(steps=seen.get('steps', 0) + 1))",
        "nn.modules.module.register_module_forward_hook(\n"
        "    lambda module, _inputs, output: output * 0.5 if module is model.body else None\n)",
    )
    handle, first = script.name("handle"), script.pick(0, 5, 8)
    script.add(f"call == {first}", before_call=f"{handle} = {registration}")
    script.add(f"call == {script.pick(10, 11)}", after_call=f"{handle}.remove()")


@habit("hooks")
def hook_inside_forward(script):
    script.add("h.requires_grad", layers="h.register_hook(lambda grad: grad * -0.5)")


# What a whole step must model exactly, or leave to Python


@habit("steps")
def counter(script):
    script.add(set_up="recent, pixels = torch.zeros(4), torch.arange(250, 256, dtype=torch.uint8)")
    uses = [
        "recent[count % 4] = loss.detach()",
        "seen['shares'] = pixels / (250 + count)",
        "seen['tenths'] = torch.tensor(count / 10)",
        "seen['running'] = (loss.detach() - recent) / (count + 1)",
    ]
    script.add(after_update="\n".join(["count = progress['steps']", *script.random.sample(uses, 2)]))
    script.add(**{script.pick("before_forward", "after_update"): "progress['steps'] += 1"})


@habit("steps")
def rate_lowered_and_put_back(script):
    script.add(
        before_forward="""
        group = optimizer.param_groups[0]
        rate = group["lr"]
        group["lr"] = rate / 10
        forward(-x, y)[0].backward()
        optimizer.step()
        group["lr"] = rate
        optimizer.zero_grad()
        """
    )


@habit("steps")
def optimizer_is_changed(script):
    change = script.pick(
        "optimizer.param_groups[0] = {**optimizer.param_groups[0], 'lr': 0.03 + progress['call'] / 200}",
        "optimizer.param_groups[0]['weight_decay'] = 0.2",
        "optimizer.param_groups[0]['lr'] = optimizer.param_groups[0]['lr'] * 0.9",
        "optimizer.state.clear()",
        "optimizer.state[model.head.weight] = {}",
    )
    script.add(script.sometimes(), **{script.pick("before_update", "after_update", "before_call"): change})


@habit("steps")
def optimizer_is_rewound_or_extended(script):
    if script.pick(True, False):
        script.add(
            "call == 3", after_call="saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))"
        )
        restore = "model.load_state_dict(saved[0]), optimizer.load_state_dict(copy.deepcopy(saved[1]))"
        return script.add(script.once(), after_call=restore)
    script.add(set_up="gain = nn.Parameter(torch.ones(()))", loss="loss = loss * gain")
    script.add(script.once(), after_call="optimizer.add_param_group({'params': [gain], 'lr': 0.001})")


@habit("steps")
def schedule(script):
    kind = script.pick("StepLR(optimizer, 3, 0.5)", "ExponentialLR(optimizer, 0.9)", "LinearLR(optimizer)")
    script.rate = script.pick(script.rate, "torch.tensor(0.1)", "torch.tensor(0.1)")
    script.add(set_up=f"schedule = optim.lr_scheduler.{kind}")
    read = "schedule.step()\nseen['rate'] = optimizer.param_groups[0]['lr'] * 1"
    script.add(**{script.pick("after_update", "after_update", "after_call"): read})


@habit("steps")
def gradients_are_edited(script):
    edit = script.pick(
        "seen['norm'] = nn.utils.clip_grad_norm_(model.parameters(), 0.1)",
        "model.head.bias.grad = None",
        "model.head.weight.grad.mul_(0.5)",
        "seen['has none'] = [p.grad is None for p in model.parameters()]",
    )
    script.add(script.sometimes(), before_update=edit)


@habit("steps")
def gradient_is_withheld(script):
    script.add(
        set_up="""
        class Shift(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, shift):
                return x + shift

            @staticmethod
            def backward(ctx, grad):
                return grad, None
        """,
        layers=f"h = Shift.apply(h, {(shift := script.member('nn.Parameter(torch.ones(8))'))})",
        before_update=f"seen['withheld'] = {shift.replace('self', 'model')}.grad is None",
    )


@habit("steps")
def result_is_differentiated_by_the_caller(script):
    """The step's backward has freed the graph up to the logits, and not that of the probe on them."""
    script.add(set_up="probe = nn.Linear(3, 2)", before_backward="result = probe(logits).square().mean()")
    further = "seen['further'] = torch.autograd.grad(result, [*probe.parameters()])"
    script.add(f"torch.is_tensor(result) and {script.sometimes() or True}", after_call=further)


@habit("steps")
def second_derivative_through_resizing(script):
    script.add(layers=f"h = F.interpolate(F.interpolate(h, {script.pick(6, 14, 22)}), 8)")
    penalty = "torch.autograd.grad(loss, model.stem.weight, create_graph=True)[0].square().sum()"
    script.add(before_backward=f"loss = loss + {penalty}")


@habit("steps")
def weights_are_written(script):
    if script.pick(True, False):
        script.add(set_up="average = model.head.weight.detach().clone()")
        return script.add(after_update="average.lerp_(model.head.weight.detach(), 0.1)")
    script.add(
        before_forward="real = model.body.weight.data\nmodel.body.weight.data = real * 0.5",
        before_update="model.body.weight.data = real",
    )


# Python's and NumPy's state


@habit("state")
def python_draws(script):
    script.add(set_up="own, numbers, order = random.Random(3), np.random.default_rng(3), [0, 1, 2, 3]")
    draw = script.pick("random.random()", "own.random()", "np.random.rand()", "float(numbers.random())")
    place, line = script.pick(
        ("layers", f"h = h * (0.5 + {draw})"),
        ("loss", f"loss = loss * (0.5 + {draw})"),
        ("layers", f"if {draw} < 0.5:\n    h = h.sin()"),
        ("layers", "random.shuffle(order)\nh = h * (1 + order[0] / 4)"),
        ("layers", "h = h + torch.from_numpy(np.random.randn(8)).to(h.dtype) / 10"),
    )
    script.add(**{place: line})
    script.add(
        script.once(), **{script.pick("before_call", "before_forward"): "random.seed(2), np.random.seed(2)"}
    )


@habit("state")
def python_state(script):
    match script.pick("attribute", "list", "array"):
        case "attribute":
            calls = script.member("0")
            script.add(layers=f"{calls} += 1\nh = h * min(1.0, {calls} / 8)")
        case "list":
            script.add(set_up="losses = []", loss="losses.append(loss.detach())")
        case "array":
            script.add(
                set_up="gains = np.ones(8)", layers="h = h * torch.from_numpy(gains).to(h.dtype).clone()"
            )
            script.add(script.sometimes(), **{script.pick("after_update", "after_call"): "gains[::2] *= 0.9"})


@habit("state")
def input_is_refilled_before_backward(script):
    """Autograd does not notice these writes. Eager's backward reads the new values only if it saved `x`."""
    # A scaling saves its factor, and so eager could not pass through it once for each head.
    in_turns = backward_for_each_head in script.habits
    changes = ("x = x - 0.5", "x = x + x") if in_turns else ("x = (x - 0.5) / 2", "x = x * 2")
    script.add(inputs=script.pick(*changes, "x = x.contiguous()"))
    refill = script.pick("x.detach().numpy()[:] = 0.5", "x.data.mul_(2)")
    script.add(script.sometimes(), before_backward=refill)


@habit("state")
def running_statistics(script):
    norm = script.member("nn.BatchNorm1d(4)")
    script.add(layers=f"h = {norm}(h)")
    if script.pick(True, False):
        norm = norm.replace("self", "model")
        frozen = f"{norm}.eval()\nloss = loss + model(x)[1].square().mean()\n{norm}.train(model.training)"
        script.add(script.sometimes(), loss=frozen)


# Errors


def caught_outside(script):
    script.wrap("call", "try:\n    ...\nexcept (IndexError, ValueError) as error:\n    result = repr(error)")


@habit("errors")
def bad_label(script):
    script.add(script.once(), before_call="y[1] = 7")
    script.add(**{script.pick("before_forward", "after_update"): "progress['steps'] += 1"})
    if script.pick(True, False):
        return caught_outside(script)
    script.add(
        set_up="""
        def step(x, y, progress, unguarded=step):
            try:
                return unguarded(x, y, progress)
            except IndexError:
                return "skipped"
        """
    )


@habit("errors")
def bad_index_caught_inside(script):
    script.add(set_up="table = torch.arange(3.0)", before_call="where = y.clone()")
    script.add(script.once(), before_call="where[2] = 5")
    script.wrap(
        "update",
        """
        try:
            seen["looked up"] = table[where]
            ...
        except IndexError:
            seen["skipped"] = seen.get("skipped", 0) + 1
        """,
    )


@habit("errors")
def python_raises(script):
    place = script.pick("layers", "before_backward", "before_update", "after_update")
    script.add("is_bad", **{place: "raise ValueError('a bad batch')"})
    script.add(flags="is_bad = False")
    script.places["call"].insert(0, f"is_bad = {script.once()}")
    caught_outside(script)


# What moves a call to another route


@habit("routes")
def batch_size_changes(script):
    script.add(
        flags=script.pick("rows = 3 if call % 5 == 4 else 6", "rows = 4 + call % 3", "rows -= call // 3")
    )


@habit("routes")
def graph_break(script):
    place, line = script.pick(
        ("layers", "torch._dynamo.graph_break()"),
        ("layers", "h = h * 2\ntorch._dynamo.graph_break()\nh.mul_(self.body.bias)"),
        ("layers", "if h.abs().max() > 1e3:\n    h = h / 2"),
        ("after_features", "seen['size'] = features.norm().item()"),
        ("before_update", "seen['loss'] = loss.item()"),
    )
    script.add(**{place: line})


@habit("routes")
def evaluation(script):
    mode = script.pick("torch.no_grad()", "torch.inference_mode()", "torch.enable_grad()")
    script.add(
        script.sometimes(),
        before_call=f"""
        model.train({script.pick(False, False, True)})
        with {mode}:
            seen["evaluated"] = model(x)[1]
        model.train()
        """,
    )


@habit("routes")
def guards_fail(script):
    if script.pick(True, False):
        return script.add(script.once(), after_call="model.head.bias.requires_grad_(False)")
    # Dynamo takes a global integer for a constant, so each value gets a graph, up to the recompile limit.
    script.calls = 18
    script.add(flags="age = max(call - 4, 0)", layers="h = h * (1 + age / 50)")


# The seeds take these in turn: a kind of habit, and the routes on which it matters.
THEMES = [
    ("draws", [*ROUTES]),
    ("activations", ["model", "model", "function", "function", "step"]),
    ("steps", ["step"]),
    ("state", [*ROUTES]),
    ("draws", [*ROUTES]),
    ("activations", ["model", "function"]),
    ("steps", ["step"]),
    ("errors", [*ROUTES, "step"]),
    ("hooks", [*ROUTES]),
    ("routes", [*ROUTES]),
    ("steps", ["step"]),
]


def _theme_of(seed):
    """Consecutive seeds also take the habits of a kind in turn, so a short run meets them all."""
    rounds, place = divmod(seed, len(THEMES))
    kinds, (kind, routes) = [kind for kind, _ in THEMES], THEMES[place]
    earlier = rounds * kinds.count(kind) + kinds[:place].count(kind)
    return kind, routes, HABITS[kind][earlier % len(HABITS[kind])]
