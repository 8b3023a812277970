package dns

import (
	"encoding/binary"

	"github.com/miekg/dns"
)

// Sizes and offsets of the wire format.
const (
	headerSize = 12
	// optSize is an OPT record without options.
	optSize = 11

	flagsOffset       = 2
	questionsOffset   = 4
	answersOffset     = 6
	authoritiesOffset = 8
	additionalsOffset = 10
)

// Bits of the header's flags.
const (
	flagResponse         = 1 << 15
	maskOpcode           = 0xf << 11
	flagTruncated        = 1 << 9
	flagRecursionDesired = 1 << 8
	flagCheckingDisabled = 1 << 4
	maskRcode            = 0xf
)

// maxQuerySize bounds what a pending query holds. Real ones, padded or with
// cookies, stay under 512 bytes.
const maxQuerySize = 1232

// message is a view of a message with one question, good for reading the few
// fields that every query needs without decoding the rest.
type message struct {
	bytes []byte
	// nameEnd is the offset past the question's name.
	nameEnd int
}

// parseMessage finds the question. It fails unless there is exactly one.
func parseMessage(bytes []byte) (message, bool) {
	if len(bytes) < headerSize || uint16At(bytes, questionsOffset) != 1 {
		return message{}, false
	}
	end := headerSize
	for end < len(bytes) && bytes[end] != 0 {
		if bytes[end] > maxLabelSize {
			return message{}, false
		}
		end += 1 + int(bytes[end])
	}
	end++
	return message{bytes, end}, end-headerSize <= maxNameSize && end+4 <= len(bytes)
}

// parseQuery accepts the queries that are safe to repeat and to ask about
// another name: one ordinary question, and at most an OPT record beside it. A
// signature is a record too, so it rules a query out.
func parseQuery(bytes []byte) (message, bool) {
	m, ok := parseMessage(bytes)
	if !ok || len(bytes) > maxQuerySize || m.flags()&(flagResponse|maskOpcode|flagTruncated) != 0 ||
		m.class() != dns.ClassINET || m.qtype() == dns.TypeAXFR || m.qtype() == dns.TypeIXFR ||
		uint16At(bytes, answersOffset) != 0 || uint16At(bytes, authoritiesOffset) != 0 {
		return message{}, false
	}
	switch opt := m.opt(); uint16At(bytes, additionalsOffset) {
	case 0:
		return m, len(opt) == 0
	case 1:
		return m, len(opt) >= optSize && opt[0] == 0 && uint16At(opt, 1) == dns.TypeOPT &&
			int(uint16At(opt, optSize-2)) == len(opt)-optSize
	}
	return message{}, false
}

func (m message) id() uint16    { return uint16At(m.bytes, 0) }
func (m message) flags() uint16 { return uint16At(m.bytes, flagsOffset) }
func (m message) name() name    { return m.bytes[headerSize:m.nameEnd] }
func (m message) qtype() uint16 { return uint16At(m.bytes, m.nameEnd) }
func (m message) class() uint16 { return uint16At(m.bytes, m.nameEnd+2) }

// opt returns the OPT record of a query, or nothing.
func (m message) opt() []byte { return m.bytes[m.nameEnd+4:] }

// wantsDNSSEC reports whether the query's sender validates answers itself.
func (m message) wantsDNSSEC() bool {
	const ednsFlagsOffset, flagDNSSECOK = 7, 1 << 15
	opt := m.opt()
	return m.flags()&flagCheckingDisabled != 0 || len(opt) > 0 && uint16At(opt, ednsFlagsOffset)&flagDNSSECOK != 0
}

// datagramLimit returns the largest UDP reply that the query's sender takes.
func (m message) datagramLimit() int {
	if opt := m.opt(); len(opt) > 0 {
		return max(int(uint16At(opt, 3)), dns.MinMsgSize)
	}
	return dns.MinMsgSize
}

func (m message) sameQuestion(other message) bool {
	return m.qtype() == other.qtype() && m.class() == other.class() && m.name().equal(other.name())
}

// reask builds in buffer a query like m, EDNS options included, with another ID
// and question.
func (m message) reask(buffer []byte, id uint16, about name, qtype uint16) message {
	buffer = binary.BigEndian.AppendUint16(buffer[:0], id)
	buffer = append(append(buffer, m.bytes[flagsOffset:headerSize]...), about...)
	buffer = binary.BigEndian.AppendUint16(buffer, qtype)
	return message{append(buffer, m.bytes[m.nameEnd+2:]...), headerSize + len(about)}
}

// isEmpty reports whether a reply gives a resolver a reason to try its next suffix.
func isEmpty(reply []byte) bool {
	return len(reply) >= headerSize && (rcodeOf(reply) != dns.RcodeSuccess || uint16At(reply, answersOffset) == 0)
}

// isDenial reports whether a reply says in full that the very name asked for does
// not exist. NXDOMAIN after a CNAME is about the CNAME's target.
func isDenial(reply []byte) bool {
	return len(reply) >= headerSize && uint16At(reply, answersOffset) == 0 &&
		uint16At(reply, flagsOffset)&(flagResponse|flagTruncated|maskRcode) == flagResponse|dns.RcodeNameError
}

// isFailure reports whether a reply says nothing about the name.
func isFailure(reply []byte) bool {
	return len(reply) < headerSize || rcodeOf(reply) != dns.RcodeSuccess && rcodeOf(reply) != dns.RcodeNameError
}

func rcodeOf(reply []byte) int { return int(uint16At(reply, flagsOffset) & maskRcode) }

func uint16At(bytes []byte, offset int) uint16 { return binary.BigEndian.Uint16(bytes[offset:]) }
