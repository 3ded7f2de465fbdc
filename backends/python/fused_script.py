"""A reproducer's `run`, which does with the kernel f and its gradient g what `Fused` does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from parity.backend import Call

from ..host import is_set

_STATE = """\
own = dict(pair for one in modules for pair in [*one.named_parameters(), *one.named_buffers()])
names = {attributes}
held = [own[name] for name in names] if own.keys() >= set(names) else list(own.values())
for one, value in zip(held, [{state}]):
    one.data = value"""
_BY_HAND = """\
{ys}, = {forward}
made = outputs(gradient({arguments}, ({ys}), ({dys})))
made = dict(zip({names} if len(made) == len({names}) else {varied_names}, made))
{wanted}, = (made[name[1:]] for name in {wanted_names})"""
_BY_JAX = """\
def forward({varied}):
    {ys}, = {forward}
    return [{followed}]
{dxs}, = jax.vjp(forward, {varied})[1]([{dys}])"""
_BY_TORCH = """\
for one in [{varied}]:
    one.add_(torch.zeros_like(one).requires_grad_())
edges = list(map(torch.autograd.graph.get_gradient_edge, [{leaves}]))
{ys}, = {forward}
{wanted}, = torch.autograd.grad([{followed}], edges, [{dys}])"""


def fused_script(call: Call, kind: str, options: Mapping[str, str]) -> list[str]:
    form, state = call.form, list(call.form["state"])
    varied = [name for name in form["varied"] if name in form["arguments"]]
    inputs = [name[1:] for name in form["wanted"] if name[1:] in form["varied"]]
    lists: dict[str, Iterable[str]] = {
        "arguments": (k if k in form["types"] else repr(call.passed[k]) for k in form["arguments"]),
        "leaves": (name if name in varied else f"held[{state.index(name)}]" for name in inputs),
        "dxs": (f"d{name}" for name in varied),
        **{"state": state, "varied": varied, "followed": call.outputs, "dys": call.cotangents},
        **{"ys": form["outputs"], "wanted": form["wanted"], "written": form["written"]},
    }
    words = {key: ", ".join(names) for key, names in lists.items()}
    forward = f"outputs(kernel({words['arguments']}))"
    if form["written"]:
        forward = f"[y for y in [*{forward}, {words['written']}] if y is not None]"
        forward += f"[: {len(form['outputs'])}]"
    body = _BY_HAND if "grad" in options else _BY_JAX if kind == "jax" else _BY_TORCH
    body = "{ys}, = {forward}" if call.direction == "forward" else body
    text = "\n".join([*[_STATE] * bool(state), body, "return {wanted}"]).format(
        **words,
        forward=forward,
        attributes=list(form["state"].values()),
        names=form["arguments"],
        varied_names=varied,
        wanted_names=form["wanted"],
    )
    head = ["kernel = " + ("torch.compile(f, dynamic=True)" if is_set(options, "compile") else "f")]
    head += ["modules = [f] * hasattr(f, 'named_buffers')"] * bool(state)
    head += ["gradient = g"] * ("grad" in options)
    head += ["", "", f"def run({', '.join([*call.inputs, *call.cotangents])}):"]
    return [*head, *(f"    {line}" for line in text.splitlines())]
