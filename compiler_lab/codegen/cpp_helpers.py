"""The few lines of C++ that kernels may call. They stand in for headers, which take far longer to compile.

A helper may use only those above it.
"""

from __future__ import annotations

_UNARY = ["sqrt", "floor", "ceil", "trunc", "rint", "lgamma"]
_BINARY = ["copysign", "nextafter", "fmod"]
# glibc's libmvec has vector forms of these, accurate to four units in the last place.
VECTOR_UNARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
VECTOR_BINARY = ["pow", "atan2", "hypot"]
_JOINED = {"sum": "{} + {}", "prod": "{} * {}", "max": "maximum({}, {})", "min": "minimum({}, {})"}

HELPERS: dict[str, str] = {
    "int64": "using int64 = long long;",
    "uint8": "using uint8 = unsigned char;",
    # Each form is given two operands, and one that needs only the first ignores the second.
    "VECTOR_MATH": """\
#ifdef HAVE_LIBMVEC
// libmvec's scalar and vector forms of a function round differently, but a value must be the same wherever in a loop
// it is computed. So the scalar form and the narrow ones are defined here, and call the widest.
#define VECTOR_MATH __attribute__((simd("notinbranch"), const))
template <class T, int BYTES> using Lanes __attribute__((vector_size(BYTES))) = T;
template <class To, class From> inline To repeated(From x) {
    constexpr int step = sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To);
    To y;
    for (int at = 0; at < sizeof y; at += step) __builtin_memcpy((char*)&y + at, &x, step);
    return y;
}
#define WIDEST(f, T, bytes, symbol) \\
    using f##_lanes = Lanes<T, bytes>; f##_lanes f##_all(f##_lanes, f##_lanes) asm(symbol);
#define FORM(f, name, symbol, ...) \\
    __attribute__((visibility("hidden"))) __VA_ARGS__ name(__VA_ARGS__, __VA_ARGS__) asm(symbol); \\
    __VA_ARGS__ name(__VA_ARGS__ a, __VA_ARGS__ b) { \\
        return repeated<__VA_ARGS__>(f##_all(repeated<f##_lanes>(a), repeated<f##_lanes>(b))); \\
    }
#define NARROW(f, T, bytes, symbol) FORM(f, f##_##bytes, symbol, Lanes<T, bytes>)
#if defined(__AVX512F__)
#define VECTOR_FORMS(f, T, x, y, z) WIDEST(f, T, 64, z) NARROW(f, T, 32, y) NARROW(f, T, 16, x) FORM(f, f##_one, #f, T)
#elif defined(__AVX2__)
#define VECTOR_FORMS(f, T, x, y, z) WIDEST(f, T, 32, y) NARROW(f, T, 16, x) FORM(f, f##_one, #f, T)
#else
#define VECTOR_FORMS(f, T, x, y, z) WIDEST(f, T, 16, x) FORM(f, f##_one, #f, T)
#endif
#else
#define VECTOR_MATH
#define VECTOR_FORMS(...)
#endif""",
}


def _declaration(name: str, type_: str, arity: int, is_vector: bool) -> str:
    signature = f"{type_} {name}({', '.join([type_] * arity)}) noexcept;"
    if not is_vector:
        return f'extern "C" {signature}'
    lanes = 4 if type_ == "float" else 2
    symbols = (f'"_ZGV{letter}N{lanes << wider}{"v" * arity}_{name}"' for wider, letter in enumerate("bde"))
    return f'extern "C" VECTOR_MATH {signature}\nVECTOR_FORMS({name}, {type_}, {", ".join(symbols)})'


for _names, _arity in ((_UNARY, 1), (_BINARY, 2), (VECTOR_UNARY, 1), (VECTOR_BINARY, 2)):
    for _name in _names:
        for _type, _suffix in (("float", "f"), ("double", "")):
            _is_vector = _names in (VECTOR_UNARY, VECTOR_BINARY)
            HELPERS[_name + _suffix] = _declaration(_name + _suffix, _type, _arity, _is_vector)

HELPERS |= {
    "bit_cast": """\
template <class To, class From> inline To bit_cast(From x) {
    To y;
    __builtin_memcpy(&y, &x, sizeof y);
    return y;
}""",
    # Of two zeros these give the first, so that `relu(-0.0)` keeps its sign as eager's does.
    **{
        name: f"""\
template <class T> inline T {name}(T a, T b) {{  // NaN wins.
    const T chosen = a {sign} b ? b : a;
    return b != b ? b : chosen;
}}"""
        for name, sign in (("maximum", "<"), ("minimum", ">"))
    },
    **{
        f"{kind}_of_lanes": f"""\
template <class T, int N> inline T {kind}_of_lanes(const T (&lanes)[N]) {{
    if constexpr (N == 1) return lanes[0];
    else {{
        T half[N / 2];
        #pragma omp simd
        for (int i = 0; i < N / 2; i++) half[i] = {joined.format("lanes[i]", "lanes[i + N / 2]")};
        return {kind}_of_lanes(half);
    }}
}}"""
        for kind, joined in _JOINED.items()
    },
    "singly": """\
// Before 13.3, GCC loses the order of neighbouring elements that it loads together under a mask (its bug 114375).
#if defined(__clang__) || __GNUC__ * 100 + __GNUC_MINOR__ >= 1303
template <class T> inline T singly(const T& x) { return x; }
#else
template <class T> inline T singly(const volatile T& x) { return x; }
#endif""",
    "hidden_zero": """\
// GCC 12 reads element -1 for `true` if it can tell that an index is a bool. A bound that it cannot see stops that.
inline int64 hidden_zero() { int64 x = 0; asm("" : "+r"(x)); return x; }""",
    "magnitude": """\
template <class T> inline T magnitude(T x) { return x < 0 ? -x : x; }
inline float magnitude(float x) { return __builtin_fabsf(x); }
inline double magnitude(double x) { return __builtin_fabs(x); }""",
    "quotient": """\
// The processor traps on a division by zero, and on the least integer divided by -1.
template <class T> inline T quotient(T a, T b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }""",
    "leftover": "template <class T> inline T leftover(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }",
    "floor_mod": "inline int64 floor_mod(int64 a, int64 b) { return (a % b + b) % b; }",
    "floor_div": "inline int64 floor_div(int64 a, int64 b) { return (a - floor_mod(a, b)) / b; }",
    "bfloat16": "using bfloat16 = unsigned short;",
    "from_bfloat16": "inline float from_bfloat16(bfloat16 x) { return bit_cast<float>(unsigned(x) << 16); }",
    "to_bfloat16": """\
inline bfloat16 to_bfloat16(float x) {  // To the nearest, and ties to even.
    unsigned bits = bit_cast<unsigned>(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}""",
    "float16": "using float16 = unsigned short;",
    "from_float16": """\
inline float from_float16(float16 x) {
    unsigned sign = unsigned(x & 0x8000) << 16, rest = x & 0x7FFF;
    unsigned normal = (rest << 13) + (rest >= 0x7C00 ? 0x70000000 : 0x38000000);
    return bit_cast<float>(sign | (rest < 0x400 ? bit_cast<unsigned>(int(rest) * 0x1p-24f) : normal));
}""",
    "to_float16": """\
inline float16 to_float16(float x) {  // To the nearest, and ties to even.
    unsigned sign = bit_cast<unsigned>(x) >> 16 & 0x8000, rest = bit_cast<unsigned>(x) & 0x7FFFFFFF;
    unsigned normal = (rest - 0x38000000 + 0xFFF + (rest >> 13 & 1)) >> 13;
    unsigned tiny = bit_cast<unsigned>(bit_cast<float>(rest) + 0.5f) - 0x3F000000;  // The addition rounds.
    return sign | (rest > 0x7F800000 ? 0x7E00 : rest >= 0x47800000 ? 0x7C00 : rest < 0x38800000 ? tiny : normal);
}""",
    "transpose_eight": """\
#if defined(__clang__) || __GNUC__ >= 12
// Three rounds of interleaving transpose 8 x 8 elements in registers.
template <class T> __attribute__((always_inline))
inline void transpose_eight(T* to, int64 pitch, const T* from, int64 stride, int64 ahead) {
    typedef T Row __attribute__((vector_size(8 * sizeof(T))));
    // For the next block, since the processor cannot follow so many rows. Past the end it is harmless.
    #pragma GCC unroll 8
    for (int k = 0; k < 8; k++) __builtin_prefetch(&from[k * stride + ahead], 0, 2);
    Row rows[4][8];
    #pragma GCC unroll 8
    for (int k = 0; k < 8; k++) __builtin_memcpy(&rows[0][k], &from[k * stride], sizeof(Row));
    #pragma GCC unroll 12
    for (int k = 0; k < 12; k++) {
        const Row a = rows[k / 4][k % 4], b = rows[k / 4][k % 4 + 4];
        rows[k / 4 + 1][k % 4 * 2] = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
        rows[k / 4 + 1][k % 4 * 2 + 1] = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
    }
    #pragma GCC unroll 8
    for (int k = 0; k < 8; k++) __builtin_memcpy(&to[k * pitch], &rows[3][k], sizeof(Row));
}
#endif""",
    "transpose_block": """\
// to[i * pitch + j] = from[j * stride + i]. The last eight along a side overlap those before.
template <class T>
inline void transpose_block(T* to, int64 pitch, const T* from, int64 stride, int64 height, int64 width) {
#if defined(__clang__) || __GNUC__ >= 12
    if (height >= 8 && width >= 8) {
        for (int64 across = 0; across < width; across += 8) {
            const int64 j = across + 8 > width ? width - 8 : across;
            for (int64 i = 0; i + 8 <= height; i += 8) {
                transpose_eight(&to[i * pitch + j], pitch, &from[j * stride + i], stride, height);
            }
            const int64 i = height - 8;
            if (height % 8) transpose_eight(&to[i * pitch + j], pitch, &from[j * stride + i], stride, height);
        }
        return;
    }
#endif
    for (int64 j = 0; j < width; j++) {
        for (int64 i = 0; i < height; i++) to[i * pitch + j] = from[j * stride + i];
    }
}""",
    "load_transposed": """\
template <class T, int WIDTH>
inline void load_transposed(T (*tile)[WIDTH], const T* from, int64 stride, int64 height, int64 width) {
    transpose_block(*tile, WIDTH, from, stride, height, width);
}""",
    "store_transposed": """\
template <class T, int WIDTH>
inline void store_transposed(T (*tile)[WIDTH], T* to, int64 stride, int64 height, int64 width) {
    transpose_block(to, stride, *tile, WIDTH, width, height);
}""",
    "IN_PLACE": "#define IN_PLACE __attribute__((always_inline)) inline  // A call would stop its loop's vectors.",
    "multiply_add": """\
inline float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}""",
    "polynomial": """\
inline float polynomial(float x, float c) { return c; }  // The constant term comes first.
template <class... Rest> inline float polynomial(float x, float c, Rest... rest) {
    return multiply_add(x, polynomial(x, rest...), c);
}""",
    "exp_near_zero": """\
inline float exp_near_zero(float r) {  // Up to ln(2) / 2 either way.
    return polynomial(r, 1.0f, 1.0f, 0.49999989f, 0.16666518f, 0.041669544f, 0.0083689872f, 0.001375115f);
}""",
    "vector_exp": """\
// Within two units in the last place. Unlike libmvec's, it stays fast on the -inf of a masked softmax.
IN_PLACE float vector_exp(float x) {
    const int unless_zero = -int(!(x < -104.0f));
    float kept = bit_cast<float>(bit_cast<int>(x) & unless_zero);
    float shifted = multiply_add(kept, 1.44269504f, 0x1.8p23f + 254), n = shifted - (0x1.8p23f + 254);
    float r = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, kept));
    unsigned both = bit_cast<unsigned>(shifted), one = both >> 1;  // The exponents of two factors that make 2^n.
    float y = exp_near_zero(r) * bit_cast<float>(one << 23) * bit_cast<float>((both - one) << 23 & unless_zero);
    return x > 89.0f ? __builtin_inff() : y;
}""",
    "choose": """\
inline float choose(bool first, float a, float b) {  // With no branch, which data would mispredict.
    unsigned mask = -unsigned(first);
    return bit_cast<float>(bit_cast<unsigned>(a) & mask | bit_cast<unsigned>(b) & ~mask);
}""",
    "bounded_exp": """\
inline float bounded_exp(float x) {  // For x between -20 and 20, or NaN.
    float shifted = multiply_add(x, 1.44269504f, 0x1.8p23f + 127);  // Its low bits are the result's exponent.
    float r = multiply_add(shifted - (0x1.8p23f + 127), -0.693147181f, x);
    return exp_near_zero(r) * bit_cast<float>(bit_cast<unsigned>(shifted) << 23);
}""",
    # The coefficients are least-squares fits at Chebyshev points. libmvec's forms of these two have up to three times
    # eager's error, which shows when results near 1 are subtracted.
    "vector_tanh": """\
IN_PLACE float vector_tanh(float x) {  // Within two units in the last place.
    float a = __builtin_fabsf(x), s = a * a;
    float series = polynomial(s, -0.333333291f, 0.133327806f, -0.0538523429f, 0.0210031135f, -0.00610434769f);
    float near = multiply_add(a * s, series, a), far = 1.0f - 2.0f / (bounded_exp(a > 10.0f ? 20.0f : a + a) + 1.0f);
    return __builtin_copysignf(a < 0.625f ? near : far, x);
}""",
    "vector_erf": """\
IN_PLACE float vector_erf(float x) {  // Within two units in the last place.
    float a = __builtin_fabsf(x), beyond = a > 4.0f ? 3.0f : a - 1.0f;
    float series = polynomial(a * a, 0.128379166f, -0.376126269f, 0.112835975f, -0.0268543288f, 0.00518931194f,
                              -0.000801885499f, 7.88249711e-05f);
    float log_rest = polynomial(beyond, -1.84960584f, -2.63895366f, -0.843202937f, -0.0413141003f, 0.00973539979f,
                                -0.00181093259f, 0.000224406302f, -1.33093904e-05f);
    float near = multiply_add(a, series, a), far = 1.0f - bounded_exp(log_rest);
    return __builtin_copysignf(a < 1.0f ? near : far, x);
}""",
}
