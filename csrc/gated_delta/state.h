// One warp's part of a state, in registers and in fp32: 16 value dims by 64 key dims.
#pragma once

#include "gated_delta/tile.h"

namespace longtail::gated_delta {

// 16 value dims of a state in fp16, as [four key dims][row].
struct RoundedState {
  Half4 quads[kHeadSize / 4][kSquare];

  // The two column halves of a warp store to distinct banks.
  LT_DEVICE Half4& at(int row, int quad) { return quads[quad][row ^ (quad >> 1 & 4)]; }

  LT_DEVICE Half8 load(int row, int vector) {
    return {arch::load_shared(&at(row, 2 * vector)), arch::load_shared(&at(row, 2 * vector + 1))};
  }
};

// 16 value dims of each token of a chunk, as [vector of tokens][row], padded for
// distinct banks.
struct TokenMatrix {
  Half8 vectors[kChunkVectors][kSquare + 4];

  LT_DEVICE Half8 load(int row, int vector) const { return arch::load_shared(&vectors[vector][row]); }

  // Stores the lane's part of a result, whose four columns begin at `token`.
  LT_DEVICE void store(const Square& square, int token, const Fragment& values) {
    LT_UNROLL
    for (int held = 0; held < 2; ++held) {
      const auto at = [&](int column) { return values[Square::element(held, column)]; };
      Half4* quads = &vectors[token / kVectorHalves][square.held_row(held)].low;
      arch::store_shared(quads + token / 4 % 2, pack(at(0), at(1), at(2), at(3)));
    }
  }
};

// A lane's two rows stand for this value dim and the next, so that it reads values and
// writes outputs in whole words.
LT_DEVICE int first_held_value(const Square& square) {
  const int row = square.held_row(0);
  return 2 * (row & 3) + (row & 8);
}

class WarpState {
  // The columns of fragments 2 * span and 2 * span + 1 are the low and the high halves
  // of the same vectors of a key.
  static constexpr int kSpans = 2, kFragments = 2 * kSpans;

 public:
  // `half` picks the key dims.
  LT_DEVICE WarpState(const Square& square, int half) : square_(square), half_(half) {}

  // `rows` points to the warp's first value dim. It is not read unless `exists`.
  LT_DEVICE void read(const float* rows, bool exists) {
    for_each_pair([&](int held, int quad, float& first, float& second) {
      const Float2* pair = reinterpret_cast<const Float2*>(rows + offset_of(held, quad));
      const Float2 loaded = arch::load_global(pair, exists);
      first = loaded.x;
      second = loaded.y;
    });
  }

  LT_DEVICE void write(float* rows) {
    for_each_pair([&](int held, int quad, float first, float second) {
      arch::store_global(reinterpret_cast<Float2*>(rows + offset_of(held, quad)), {first, second});
    });
  }

  LT_DEVICE void round_into(RoundedState& rounded) {
    for_each_pair([&](int held, int quad, float first, float second) {
      Half2* words = &rounded.at(square_.held_row(held), quad).low;
      arch::store_shared(words + held_word(), arch::pack_halves(first, second));
    });
  }

  // state = decay * state + updates * keys
  LT_DEVICE void advance(float decay, const TokenMatrix& updates, const Tile& tile) {
    const mma884::Cell cell = mma884::b_cell(mma884::BOrder::kRow, square_.lane(), 0);
    // Summed apart from the state: tensor cores round towards zero, which would wear
    // away a state that is kept for many thousands of tokens.
    Fragment added[kFragments] = {};
    LT_UNROLL
    for (int vector = 0; vector < kChunkVectors; ++vector) {
      const Half8 row = updates.load(square_.supplied_row(), vector);
      LT_UNROLL
      for (int quad = 0; quad < 2; ++quad) {
        const int token = vector * kVectorHalves + 4 * quad + cell.row;
        const Half4 four_updates = quad ? row.high : row.low;
        LT_UNROLL
        for (int span = 0; span < kSpans; ++span) {
          const Half8 key = tile.key(token, vector_of(span, cell.column / 4));
          arch::mma_m8n8k4<mma884::BOrder::kRow>(added[2 * span], four_updates, key.low);
          arch::mma_m8n8k4<mma884::BOrder::kRow>(added[2 * span + 1], four_updates, key.high);
        }
      }
    }
    LT_UNROLL
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      LT_UNROLL
      for (int element = 0; element < kFragmentSize; ++element) {
        sums_[fragment][element] = decay * sums_[fragment][element] + added[fragment][element];
      }
    }
  }

 private:
  // The vector of key dims behind a quad of a product's eight columns.
  LT_DEVICE int vector_of(int span, int quad) const {
    return 8 * half_ + 4 * square_.column_half() + 2 * span + quad;
  }

  // Which word of each quad of columns the lane holds.
  LT_DEVICE int held_word() const { return mma884::c_cell(square_.lane(), 0).column / 2; }

  LT_DEVICE int offset_of(int held, int quad) const {
    return (first_held_value(square_) + held) * kHeadSize + 4 * quad + 2 * held_word();
  }

  // Visits neighbouring key dims, with which of the lane's rows and which quad they are in.
  template <class Visit>
  LT_DEVICE void for_each_pair(Visit visit) {
    LT_UNROLL
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      LT_UNROLL
      for (int element = 0; element < kFragmentSize; element += 2) {
        const int quad = 2 * vector_of(fragment / 2, element / 4) + fragment % 2;
        visit(element / 2 % 2, quad, sums_[fragment][element], sums_[fragment][element + 1]);
      }
    }
  }

  const Square square_;
  const int half_;
  Fragment sums_[kFragments];
};

}  // namespace longtail::gated_delta
