"""A request's images. They come as `data:` URLs, and no other URL is ever fetched."""

from collections.abc import Iterable

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Image, Images
from ray_rlhf.core.input_limits import REQUEST_IMAGES, REQUEST_PIXELS, Limit
from ray_rlhf.core.records import Messages
from ray_rlhf.serving.apis.fields import Fields
from ray_rlhf.serving.calls import ApiError
from ray_rlhf.text.image_marks import images_in, mark

IMAGE_PARTS = ("image_url", "input_image")  # of Chat Completions, and of Responses


class RequestImages:
    """`earlier` are those of a conversation that the request continues."""

    def __init__(self, earlier: Iterable[Image] = ()) -> None:
        self._images = list(earlier)

    def read(self, part: Fields) -> str:
        """Check a content part's image, and return the mark that stands for it in the text."""
        if "file_id" in part.left:
            fault = "is not supported by this server; send a data: URL as 'image_url'"
            raise part.invalid("file_id", fault, "unsupported_parameter")
        is_nested = isinstance(part.left.get("image_url"), dict)
        holder, name = (part.nested("image_url"), "url") if is_nested else (part, "image_url")
        url, param = holder.required(name, str, dict), holder.prefix + name
        _check(REQUEST_IMAGES, len(self._images) + 1, param)
        try:
            image = Image.from_data_url(str(url), f"'{param}'")
        except InputError as error:
            raise ApiError(f"{error}.", code="invalid_image", param=param) from None
        self._images.append(image)
        _check(REQUEST_PIXELS, sum(own.size[0] * own.size[1] for own in self._images), param)
        # The model's processor decides the resolution, so `low` could not be honoured.
        holder.one_of("detail", ("auto", "high"), "auto")
        if is_nested:
            holder.finish()
        return mark(image)

    def shown_in(self, messages: Messages) -> Images:
        try:
            return images_in(messages, self._images)
        except InputError as error:
            raise ApiError(f"In this request, {error}.", code="invalid_image") from None


def _check(limit: Limit, size: int, param: str) -> None:
    if size > limit.most:
        raise ApiError(f"'{param}' takes the request over {limit}.", 400, "invalid_image", param)
