package dnscache

import (
	"bytes"
	"slices"
)

// Sizes of the wire format.
const (
	HeaderSize       = 12
	idSize           = 2
	typeAndClassSize = 4
	optSize          = 11
	cookieSize       = 8
)

// cookieOption is the code and the length that come before a client cookie.
var cookieOption = []byte{0, 10, 0, cookieSize}

// Key is a query without the parts that its answer does not depend on. Its ID and any client
// cookie are zeros, and its name is in lower case. All else counts, since a server may heed it.
type Key string

// AppendKey appends the key of a query, which must have one question.
func AppendKey(buffer, query []byte) []byte {
	buffer = append(buffer, query...)
	key := buffer[len(buffer)-len(query):]
	clear(key[:idSize])
	for i := HeaderSize; key[i] != 0; i++ {
		if 'A' <= key[i] && key[i] <= 'Z' {
			key[i] += 'a' - 'A'
		}
	}
	clear(cookieOf(key))
	return buffer
}

// questionEnd returns the offset after a message's one question. Like eBPF, it ends the name at the first zero.
func questionEnd(message []byte) int {
	return HeaderSize + bytes.IndexByte(message[HeaderSize:], 0) + 1 + typeAndClassSize
}

// cookieOf returns a query's client cookie, if that is its only option.
func cookieOf(query []byte) []byte {
	option := query[min(questionEnd(query)+optSize, len(query)):]
	if len(option) != len(cookieOption)+cookieSize || !slices.Equal(option[:len(cookieOption)], cookieOption) {
		return nil
	}
	return option[len(cookieOption):]
}
