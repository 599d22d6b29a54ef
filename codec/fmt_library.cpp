// This is fmt's compiled part. Its shared library is not linked, since a Python process may have
// loaded another version under the same name.

#include <fmt/format-inl.h>

namespace fmt {

template auto locale_ref::get<std::locale>() const -> std::locale;
template auto detail::thousands_sep_impl(locale_ref) -> detail::thousands_sep_result<char>;
template auto detail::decimal_point_impl(locale_ref) -> char;
template auto detail::dragonbox::to_decimal(float) noexcept -> detail::dragonbox::decimal_fp<float>;
template auto detail::dragonbox::to_decimal(double) noexcept
    -> detail::dragonbox::decimal_fp<double>;

}  // namespace fmt
