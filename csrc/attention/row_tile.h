// A tile of query rows on its way through the keys: all that prefill and decode
// share, which is everything but the matrix products and the loads.
#pragma once

#include <type_traits>

#include "attention/sequence.h"
#include "attention/softmax.h"

namespace longtail::attention {

// `Layout` (attention/products.h) says where a lane's fragments lie in the tile. A
// lane scores its `held` rows, and sums values for its `output` rows, which
// include them. `adjusts_scores` compiles in the soft cap and ALiBi.
template <class Layout, bool adjusts_scores>
class RowTile {
  static constexpr int kHeldRows = Layout::kHeldRows, kOutputRows = Layout::kOutputRows;
  using Scores = typename Layout::Scores;
  using Outputs = typename Layout::Outputs;
  static constexpr int kScoresPerFragment = std::extent_v<Scores, 1>;
  static constexpr int kOutputsPerFragment = std::extent_v<Outputs, 1>;

 public:
  LT_DEVICE RowTile(const AttentionParams& params, const Sequence& sequence, Layout layout,
                    TileOrigin origin)
      : params_(params), layout_(layout),
        scale_(kLog2E * params.scale * scale_of(params, params.cache.keys)) {
    const KeyRange first = sequence.visible_keys(params, origin.row(params_, 0).token);
    const KeyRange last = sequence.visible_keys(params, origin.row(params_, Layout::kRows - 1).token);
    keys_ = {first.begin, last.end};
    unmasked_ = {last.begin, first.end};
    LT_UNROLL
    for (int held = 0; held < kHeldRows; ++held) {
      const QueryRow row = held_row(origin, held);
      visible_[held] = sequence.visible_keys(params, row.token);
      if constexpr (adjusts_scores) {
        positions_[held] = sequence.position(row.token);
        slopes_[held] =
            params.alibi_slopes ? kLog2E * arch::load_global(params.alibi_slopes + row.head) : 0;
      }
    }
  }

  // The keys that some row of the tile sees.
  LT_DEVICE KeyRange keys() const { return keys_; }

  LT_DEVICE Half8 read_query(TileOrigin origin, int row_in_tile, int chunk) const {
    const QueryRow row = origin.row(params_, row_in_tile);
    const Half* query = params_.query.row(origin.first_token + row.token, row.head);
    return arch::load_global(reinterpret_cast<const Half8*>(query) + chunk,
                             chunk * kHalvesPerChunk < params_.head_size());
  }

  // Turns the dot products with a tile of keys into softmax weights, and
  // rescales the outputs so far to match.
  LT_DEVICE void weigh(Scores& scores, int first_key) {
    float shrink[kHeldRows], of_outputs[kOutputRows];
    to_weights(scores, first_key, shrink);
    layout_.spread_over_outputs(shrink, of_outputs);
    rescale(of_outputs);
  }

  // The first half of weigh(). `shrink` gets the factor by which each row's earlier weights do.
  LT_DEVICE void to_weights(Scores& scores, int first_key, float (&shrink)[kHeldRows]) {
    to_logits(scores, first_key);
    if (first_key < unmasked_.begin || first_key + Layout::kKeys > unmasked_.end) {
      for_each_score(scores, [&](float& score, int held, int key) {
        if (!visible_[held].contains(first_key + key)) score = -INFINITY;
      });
    }
    float maxima[kHeldRows];
    LT_UNROLL
    for (float& maximum : maxima) maximum = -INFINITY;
    for_each_score(scores, [&](float& score, int held, int) {
      maxima[held] = fmaxf(maxima[held], score);
    });
    LT_UNROLL
    for (int held = 0; held < kHeldRows; ++held) {
      shrink[held] = softmax_[held].admit(
          Layout::reduce_over_row(maxima[held], [](float a, float b) { return fmaxf(a, b); }));
    }
    for_each_score(scores, [&](float& score, int held, int) {
      score = softmax_[held].weight(score);
      softmax_[held].sum += score;
    });
  }

  LT_DEVICE void rescale(const float (&shrink)[kOutputRows]) {
    LT_UNROLL
    for (int fragment = 0; fragment < Layout::kOutputFragments; ++fragment) {
      LT_UNROLL
      for (int element = 0; element < kOutputsPerFragment; ++element) {
        outputs[fragment][element] *= shrink[Layout::output_row_of(fragment, element)];
      }
    }
  }

  LT_DEVICE void write_output(TileOrigin origin) const {
    const auto factors = by_output_row<float>([&](int held) {
      const QueryRow row = held_row(origin, held);
      const RunningSoftmax total = row_total(held);
      write_log_sum(params_, total, origin.first_token + row.token, row.head,
                    row.exists && layout_.leads_row());
      return output_factor(params_, total, row.head);
    });
    for_each_output_row(origin, [&](int index, QueryRow row) {
      Half* output = params_.output.row(origin.first_token + row.token, row.head);
      const float factor = factors.of_row[index];
      for_each_dim_pair(index, [&](int dim, float first, float second) {
        arch::store_global(reinterpret_cast<Half2*>(output + dim),
                           arch::pack_halves(first * factor, second * factor),
                           row.exists && dim < params_.value_size());
      });
    });
  }

  // `index_of(row)` places a row in the two arrays of partial results.
  template <class IndexOf>
  LT_DEVICE void write_partial(TileOrigin origin, const Partials& partials, IndexOf index_of) const {
    LT_UNROLL
    for (int held = 0; held < kHeldRows; ++held) {
      const QueryRow row = held_row(origin, held);
      const RunningSoftmax total = row_total(held);
      arch::store_global(partials.totals + index_of(row), Float2{total.maximum, total.sum},
                         row.exists && layout_.leads_row());
    }
    for_each_output_row(origin, [&](int index, QueryRow row) {
      float* partial = partials.outputs + index_of(row) * params_.value_size();
      for_each_dim_pair(index, [&](int dim, float first, float second) {
        arch::store_global(reinterpret_cast<Float2*>(partial + dim), Float2{first, second},
                           row.exists && dim < params_.value_size());
      });
    });
  }

  // The weighted sums of values, to which the kernel adds.
  Outputs outputs = {};

 private:
  LT_DEVICE QueryRow held_row(TileOrigin origin, int held) const {
    return origin.row(params_, layout_.held_row(held));
  }

  template <class Item>
  struct ByOutputRow {
    Item of_row[kOutputRows];
  };

  // Takes `of_held(held)` from whichever lane holds each output row.
  template <class Item, class OfHeld>
  LT_DEVICE ByOutputRow<Item> by_output_row(OfHeld of_held) const {
    Item items[kHeldRows];
    LT_UNROLL
    for (int held = 0; held < kHeldRows; ++held) items[held] = of_held(held);
    ByOutputRow<Item> spread;
    layout_.spread_over_outputs(items, spread.of_row);
    return spread;
  }

  template <class Visit>
  LT_DEVICE void for_each_output_row(TileOrigin origin, Visit visit) const {
    const auto exist = by_output_row<int>([&](int held) { return held_row(origin, held).exists; });
    const auto tokens = by_output_row<int>([&](int held) { return held_row(origin, held).token; });
    const auto heads = by_output_row<int>([&](int held) { return held_row(origin, held).head; });
    LT_UNROLL
    for (int index = 0; index < kOutputRows; ++index) {
      visit(index, QueryRow{exist.of_row[index] != 0, tokens.of_row[index], heads.of_row[index]});
    }
  }

  // Each lane has summed only the weights that it holds.
  LT_DEVICE RunningSoftmax row_total(int held) const {
    return {softmax_[held].maximum,
            Layout::reduce_over_row(softmax_[held].sum, [](float a, float b) { return a + b; })};
  }

  // Calls visit(score, which of the lane's rows, key within the tile).
  template <class Visit>
  LT_DEVICE void for_each_score(Scores& scores, Visit visit) const {
    LT_UNROLL
    for (int fragment = 0; fragment < Layout::kScoreFragments; ++fragment) {
      LT_UNROLL
      for (int element = 0; element < kScoresPerFragment; ++element) {
        visit(scores[fragment][element], Layout::held_row_of(element),
              layout_.held_key(fragment, element));
      }
    }
  }

  template <class Visit>
  LT_DEVICE void for_each_dim_pair(int index, Visit visit) const {
    LT_UNROLL
    for (int fragment = 0; fragment < Layout::kOutputFragments; ++fragment) {
      LT_UNROLL
      for (int element = 0; element < kOutputsPerFragment; element += 2) {
        if (Layout::output_row_of(fragment, element) != index) continue;
        visit(layout_.held_dim(fragment, element), outputs[fragment][element],
              outputs[fragment][element + 1]);
      }
    }
  }

  LT_DEVICE void to_logits(Scores& scores, int first_key) const {
    if (adjusts_scores && params_.soft_cap != 0) {
      // tanh(x) = 1 - 2 / (e^2x + 1); these chips have no instruction for it.
      const float inner = 2 * scale_ * arch::fast_reciprocal(params_.soft_cap);
      const float cap = kLog2E * params_.soft_cap;
      for_each_score(scores, [&](float& score, int, int) {
        score = cap - 2 * cap * arch::fast_reciprocal(arch::fast_exp2(score * inner) + 1);
      });
    } else {
      for_each_score(scores, [&](float& score, int, int) { score *= scale_; });
    }
    if (adjusts_scores && params_.alibi_slopes) {
      for_each_score(scores, [&](float& score, int held, int key) {
        score -= slopes_[held] * fabsf(float(first_key + key - positions_[held]));
      });
    }
  }

  const AttentionParams& params_;
  const Layout layout_;
  const float scale_;  // from a dot product to a logit

  KeyRange keys_, unmasked_, visible_[kHeldRows];
  int positions_[kHeldRows];
  float slopes_[kHeldRows];
  RunningSoftmax softmax_[kHeldRows];
};

}  // namespace longtail::attention
