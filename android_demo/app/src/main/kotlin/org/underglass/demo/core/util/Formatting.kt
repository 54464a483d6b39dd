package org.underglass.demo.core.util

import java.util.Locale

private const val MAX_MESSAGE_LENGTH = 300

/** Returns this format string filled with [arguments]. The UI is English only, so the device's locale is ignored. */
fun String.formatInvariant(vararg arguments: Any?): String = format(Locale.ROOT, *arguments)

/**
 * Returns the message of this exception's root cause, as one line of at most 300 characters.
 *
 * Reflection and class loading wrap the informative exception in others, so the outer messages are omitted.
 */
fun Throwable.formatRootCause(): String {
    val rootCause = generateSequence(this) { it.cause }.last()
    var message = rootCause.message ?: rootCause.javaClass.simpleName
    if (rootCause is LinkageError) message = "cannot load a library: $message"
    return message.trim().replace(Regex("\\s+"), " ").take(MAX_MESSAGE_LENGTH)
}
