"""The mixer's equations for one example, written the slow and obvious way, to check the batched code against."""

import torch
import torch.nn.functional as F


def linear(layer, group, x):
    return x @ layer.weight[group] + layer.bias[group]


def learner(module, group, x):
    x = linear(module.project, group, x) if hasattr(module.project, "weight") else x
    return (
        torch.stack([F.cosine_similarity((w * x)[:, None], (w * x)[None], dim=-1) for w in module.w[group]])
        .mean(0)
        .relu()
    )


def appnp(module, group, x, graph):
    result = h = linear(module.lin2, group, linear(module.lin1, group, x).relu())
    for _ in range(2):
        result = 0.9 * graph @ result + 0.1 * h
    return result / 2


def network(module, group, x, initial=None):
    a1 = learner(module.learner1, group, x)
    a1 = a1 if initial is None else (a1 + initial) / 2
    z1 = appnp(module.gnn, group, x, a1)
    if initial is not None:
        z2 = appnp(module.gnn, group, x, initial)
    else:
        z2 = linear(module.mlp[-1], group, F.gelu(linear(module.mlp[0], group, x)) if len(module.mlp) > 1 else x)
    a2 = learner(module.learner2, group, torch.cat([z1, z2], 1))
    a2 = a2 if initial is None else (a2 + initial) / 2
    return (a1 + a2) / 2, (z1 + z2) / 2


def knn(x):
    nearest = F.cosine_similarity(x[:, None], x[None], dim=-1).topk(min(4, len(x))).indices
    return torch.zeros(len(x), len(x), dtype=x.dtype).scatter(1, nearest, 1.0)


def elbo(q, p):
    bernoulli = torch.distributions.Bernoulli
    return 0.5 * torch.distributions.kl_divergence(bernoulli(logits=q), bernoulli(logits=p)).mean()


def rewrite(mixer, hidden, states, nodes):
    """`nodes` has each modality's positions. Gives the layer's input, and the local and global elbo."""
    present = [index for index, positions in enumerate(nodes) if positions]
    posteriors = [network(mixer.local_posterior, i, hidden[nodes[i]], knn(hidden[nodes[i]]))[0] for i in present]
    priors = [network(mixer.local_prior, i, hidden[nodes[i]])[0] for i in present]
    everyone = [position for positions in nodes for position in positions]
    q, zq = network(mixer.global_posterior, 0, hidden[everyone], torch.block_diag(*posteriors))
    p, zp = network(mixer.global_prior, 0, hidden[everyone])
    z, rewritten = (zq + zp) / 2, hidden.clone()
    for index, part in zip(present, z.split([len(nodes[i]) for i in present]), strict=True):
        rewritten[states[index]] = part.mean(0)
    rewritten[everyone] = z
    return 0.9 * hidden + 0.1 * rewritten, torch.stack(list(map(elbo, posteriors, priors))).mean(), elbo(q, p)
