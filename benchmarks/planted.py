"""Cells for `benchmarks/advice.py`. Each slow one has one cause, on the line that ends in `# <- cause`.

`FIRST` and `HEALTHY` were written with the rules. `LATER` were written once the rules were fixed.
"""

SET_UP = """
import math, time, numpy as np, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
import compiler_lab

def mlp(*sizes):
    layers = [layer for a, b in zip(sizes, sizes[1:]) for layer in (nn.Linear(a, b), nn.GELU())]
    return nn.Sequential(*layers[:-1])
"""

FIRST = {
    "float64 logits": """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(64, 128, 64), nn.Linear(64, 2001)
    def forward(self, x):
        logits = self.head(self.body(x))
        logits = logits.double()  # <- float64
        return logits.log_softmax(-1).exp().mean(0)
model, x = Model(), torch.randn(256, 64)
with torch.no_grad():
    for step in range(8):
        y = model(x)
""",
    "float64 from NumPy": """
table = np.random.rand(512, 512)
weights = torch.from_numpy(table)  # <- float64
x = torch.randn(256, 512)
def project(x):
    return torch.tanh(x.to(weights.dtype) @ weights)
for step in range(8):
    y = project(x)
""",
    "float64 factory": """
def encode(x):
    positions = torch.arange(x.shape[-1], dtype=torch.float64)  # <- float64
    angles = x * positions
    return torch.sin(angles) + torch.cos(angles)
batches = [torch.randn(512, 512) for _ in range(8)]
for x in batches:
    y = encode(x)
""",
    "float32 products": """
model, x = mlp(2048, 2048, 2048), torch.randn(768, 2048)
with torch.no_grad():
    for step in range(3):
        y = model(x)  # <- autocast
""",
    "loop over rows": """
def apply(x, w):
    rows = []
    for i in range(x.shape[0]):  # <- loop
        rows.append(torch.relu(x[i] @ w))
    return torch.stack(rows)
x, w = torch.randn(48, 256), torch.randn(256, 256)
for step in range(8):
    y = apply(x, w)
""",
    "loop over heads": """
class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(96, 8) for _ in range(3))
    def forward(self, x):
        return (self.q(x) @ self.k(x).transpose(-1, -2)).softmax(-1) @ self.v(x)
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(Head() for _ in range(12))
    def forward(self, x):
        return torch.cat([head(x) for head in self.heads], -1)  # <- loop
model, x = Attention(), torch.randn(4, 16, 96)
with torch.no_grad():
    for step in range(8):
        y = model(x)
""",
    "the cell's loop over rows": """
x, w, out = torch.randn(200, 64), torch.randn(64, 64), []
for i in range(200):  # <- loop
    out.append(torch.tanh(x[i] @ w))
""",
    "a batch of one": """
model, samples = mlp(1024, 1024, 1024), [torch.randn(1, 1024) for _ in range(20)]
with torch.no_grad():
    for sample in samples:
        y = model(sample)  # <- small-batch
""",
    "item in a loop": """
def total(x):
    result = 0.0
    for i in range(len(x)):
        if x[i].sum().item() > 0:  # <- wait
            result += 1
    return x * result
x = torch.randn(64, 256)
for step in range(8):
    y = total(x)
""",
    "tolist": """
model, x = mlp(64, 512), torch.randn(512, 64)
with torch.no_grad():
    for step in range(8):
        y = model(x)
        kept = y.cpu().tolist()  # <- wait
""",
    "a mask": """
def loss(x, y):
    error = (x - y) ** 2
    chosen = error[y > 0]  # <- mask
    return chosen.sum()
x, y = torch.randn(512, 1024), torch.randn(512, 1024)
for step in range(8):
    z = loss(x, y)
""",
    "a tensor from lists": """
model, rows = mlp(128, 128, 16), np.random.rand(256, 128).tolist()
with torch.no_grad():
    for step in range(8):
        x = torch.tensor(rows)  # <- copy
        y = model(x)
""",
    "a slow data set": """
class Files(Dataset):
    def __len__(self):
        return 128
    def __getitem__(self, index):
        time.sleep(0.001)  # <- loader
        return torch.ones(64)
model = mlp(64, 256, 8)
with torch.no_grad():
    for x in DataLoader(Files(), batch_size=16):
        y = model(x)
""",
    "slow Python": """
def checksum(n):
    return sum(i * i % 7 for i in range(n))  # <- python
model, x = mlp(64, 256, 8), torch.randn(64, 64)
with torch.no_grad():
    for step in range(8):
        y = model(x)
        tag = checksum(200_000)
""",
    "slow Python in main": """
def main():
    model, x = mlp(64, 256, 8), torch.randn(64, 64)
    for step in range(10):
        with torch.no_grad():
            y = model(x)
        names = sorted(str(i) for i in range(40_000))  # <- python
main()
""",
    "a disabled function": """
@compiler_lab.disable
def activation(x):
    return x * torch.sigmoid(x) + torch.tanh(x) * x.exp() - x.cos() * x  # <- eager
def forward(x):
    return activation(x * 0.5).sum(-1)
x = torch.randn(1024, 512)
for step in range(8):
    y = forward(x)
""",
    "tensor work that main leaves eager": """
def main():
    model, x = mlp(64, 1024), torch.randn(1024, 64)
    for step in range(10):
        with torch.no_grad():
            y = model(x)
        y = (y.sin() * y.cos()).exp() + y.tanh() * y.erf()  # <- eager
main()
""",
    "a recompile in every step": """
def iterate(x, depth):
    y = x.sin()
    for _ in range(depth):  # <- recompile
        y = y.cos()
    return y
x = torch.randn(64, 64)
for depth in range(1, 8):
    y = iterate(x, depth)
""",
    "evaluation with gradients": """
model, x = mlp(256, 1024, 1024, 10), torch.randn(128, 256)
for step in range(8):
    scores = model(x).softmax(-1)  # <- unused-gradients
""",
    "a backbone that is not frozen": """
backbone, head, x = mlp(512, 512, 512, 512), nn.Linear(512, 4), torch.randn(128, 512)
optimizer = torch.optim.SGD(head.parameters(), 0.01)
for step in range(8):
    optimizer.zero_grad()
    features = backbone(x)  # <- unused-weight-gradients
    head(features).square().mean().backward()
    optimizer.step()
""",
    "the same product in every call": """
class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(512, 512)), nn.Parameter(torch.randn(512, 512))
    def forward(self, x):
        weight = torch.tanh(self.a @ self.b)  # <- repeated-work
        return x @ weight
model = Adapter()
with torch.no_grad():
    for x in [torch.randn(32, 512) for _ in range(8)]:
        y = model(x)
""",
    "an inverse": """
def fit(a, b):
    gram = a + 100 * torch.eye(len(a))
    return torch.linalg.inv(gram) @ b  # <- costly-call
for a, b in [(torch.randn(384, 384), torch.randn(384, 4)) for _ in range(6)]:
    x = fit(a, b)
""",
    "a sort for five values": """
def best(scores):
    scores = scores.softmax(-1)
    values, indices = scores.sort(-1, descending=True)  # <- costly-call
    return values[:, :5], indices[:, :5]
x = torch.randn(32, 4096)
for step in range(6):
    y = best(x)
""",
    "a diagonal matrix": """
def scale(x, s):
    y = x.relu()
    return y @ torch.diag(s)  # <- costly-call
x, s = torch.randn(256, 768), torch.rand(768)
for step in range(6):
    y = scale(x, s)
""",
}

HEALTHY = {
    "inference": """
model, x = mlp(256, 1024, 256).eval(), torch.randn(256, 256)
with torch.no_grad():
    for step in range(10):
        y = model(x)
""",
    "training": """
model, losses = mlp(128, 512, 512, 10), []
optimizer = torch.optim.AdamW(model.parameters())
for x, target in [(torch.randn(256, 128), torch.randint(10, (256,))) for _ in range(10)]:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), target)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
""",
    "a transformer": """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.mlp = nn.LayerNorm(128), nn.Linear(128, 384), mlp(128, 512, 128)
    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(8, 64, 3, 4, 32).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(8, 64, 128)
        return x + self.mlp(x)
def run(blocks, x):
    for block in blocks:
        x = block(x)
    return x
blocks = nn.ModuleList(Block() for _ in range(4))
with torch.no_grad():
    for step in range(8):
        x = torch.randn(8, 64, 128)
        y = run(blocks, x)
""",
    "convolutions": """
model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.MaxPool2d(2)).eval()
x = torch.randn(16, 3, 32, 32)
with torch.no_grad():
    y = model(x)
""",
    "a solve": """
a, b = torch.randn(384, 384) + 50 * torch.eye(384), torch.randn(384, 4)
for step in range(8):
    x = torch.linalg.solve(a, b).tanh()
""",
}

LATER = {
    "a float64 buffer": """
class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        angles = np.outer(np.arange(256), 1e4 ** -np.linspace(0, 1, 128))
        self.register_buffer("angles", torch.tensor(angles))  # <- float64
        self.out = nn.Linear(128, 8)
    def forward(self, x):
        x = (x * self.angles.cos()).tanh() + (x.flip(-1) * self.angles.sin()).exp()
        return self.out(x.float())
model = Rotary().eval()
with torch.inference_mode():
    for x in torch.randn(6, 16, 256, 128):
        y = model(x)
""",
    "a loss for each sample": """
def contrastive(anchors, others):
    total = 0
    for anchor, other in zip(anchors, others):  # <- loop
        total = total + 1 - F.cosine_similarity(anchor, other, dim=0)
    return total / len(anchors)
encoder = mlp(32, 64, 32)
optimizer = torch.optim.SGD(encoder.parameters(), 0.1)
for a, b in DataLoader(TensorDataset(torch.randn(192, 32), torch.randn(192, 32)), batch_size=24):
    optimizer.zero_grad()
    contrastive(encoder(a), encoder(b)).backward()
    optimizer.step()
""",
    "a norm of each gradient": """
model, norms = mlp(*[32] * 24), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def log_gradients():
    for weight in model.parameters():
        norms.append([value.item() for value in weight.grad.flatten()[:48]])  # <- wait
for step in range(8):
    optimizer.zero_grad()
    model(torch.randn(64, 32)).square().mean().backward()
    log_gradients()
    optimizer.step()
""",
    "a slow collate": """
def collate(texts):
    ids = [[sum(map(ord, word * 40)) % 1000 for word in text.split()] for text in texts]  # <- loader
    return torch.tensor(ids)
model = nn.Sequential(nn.EmbeddingBag(1000, 64), mlp(64, 128, 2))
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(["the quick brown fox jumps " * 30] * 256, batch_size=32, collate_fn=collate)
def train():
    for ids in loader:
        optimizer.zero_grad()
        model(ids).logsumexp(-1).mean().backward()
        optimizer.step()
train()
""",
    "a shuffle in Python": """
import random
class Subsample(nn.Module):
    def forward(self, x):
        order = random.sample(range(40_000), 40_000)  # <- python
        return x[:, order[0] % 2 :: 2]
model = nn.Sequential(Subsample(), mlp(64, 128, 64))
with torch.no_grad():
    for step in range(6):
        y = model(torch.randn(4, 512, 64))
""",
    "a teacher with gradients": """
teacher, student = mlp(256, 1024, 1024, 16), mlp(256, 64, 16)
optimizer = torch.optim.Adam(student.parameters())
for x in torch.randn(8, 128, 256):
    target = teacher(x)  # <- unused-weight-gradients
    loss = F.mse_loss(student(x), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
""",
    "keys that are normalised again": """
keys = torch.randn(20_000, 128)
def search(queries):
    unit = F.normalize(keys, dim=-1)  # <- repeated-work
    return (queries @ unit.T).argmax(-1)
for queries in torch.randn(8, 1, 128):
    found = search(queries)
""",
    "a Mahalanobis distance": """
def distance(x, samples):
    covariance = samples.T @ samples / len(samples) + torch.eye(512)
    precision = covariance.inverse()  # <- costly-call
    return ((x @ precision) * x).sum(-1)
d = distance(torch.randn(8, 512), torch.randn(64, 512))
""",
    "a list that grows": """
def smoothed(history):
    return torch.stack(history).mean(0).tanh()  # <- recompile
history = []
for step in range(7):
    history.append(torch.randn(128, 128))
    y = smoothed(history)
""",
    "a trip through NumPy": """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 1024), nn.Linear(1024, 64)
    def forward(self, x):
        h = self.up(x)
        h = h.clamp(max=np.percentile(h.numpy(), 99).item())  # <- python
        return self.down(h)
model = Block()
with torch.no_grad():
    for x in torch.randn(8, 256, 64):
        y = model(x)
""",
}
