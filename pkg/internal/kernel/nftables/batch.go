package nftables

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

const (
	tableName = "sluice"
	// headerSize covers a netlink header and the nfgenmsg that follows it.
	headerSize = unix.NLMSG_HDRLEN + 4
)

// batch builds nf_tables messages in a single buffer. The nftables library allocates several times for each attribute,
// which is too slow for a table with a million elements.
type batch struct {
	bytes []byte
	// message is where the last message starts.
	message int
	// elements counts the set elements that the batch adds or deletes.
	elements int
	// err is the first failure to encode an expression.
	err error
}

// newTransaction returns a batch whose messages the kernel applies all together or not at all.
func newTransaction() *batch {
	b := &batch{}
	b.header(unix.NFNL_MSG_BATCH_BEGIN, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES)
	return b
}

// isEmpty reports whether a transaction has no message after its opening one.
func (b *batch) isEmpty() bool { return b.message == 0 }

// begin starts a message about the table or something in it. Every such message names the table in attribute 1.
func (b *batch) begin(operation, flags uint16) {
	b.header(unix.NFNL_SUBSYS_NFTABLES<<8|operation, flags, unix.NFPROTO_INET, 0)
	b.text(unix.NFTA_TABLE_NAME, tableName)
}

func (b *batch) header(kind, flags uint16, family uint8, resource uint16) {
	b.endMessage()
	b.message = len(b.bytes)
	var header [headerSize]byte
	binary.NativeEndian.PutUint16(header[4:], kind)
	binary.NativeEndian.PutUint16(header[6:], unix.NLM_F_REQUEST|flags)
	header[unix.NLMSG_HDRLEN] = family
	binary.BigEndian.PutUint16(header[unix.NLMSG_HDRLEN+2:], resource)
	b.bytes = append(b.bytes, header[:]...)
}

func (b *batch) endMessage() {
	if len(b.bytes) > 0 {
		binary.NativeEndian.PutUint32(b.bytes[b.message:], uint32(len(b.bytes)-b.message))
	}
}

// open starts an attribute, whose value is all that is appended until close.
func (b *batch) open(kind uint16) (start int) {
	start = len(b.bytes)
	b.bytes = binary.NativeEndian.AppendUint16(append(b.bytes, 0, 0), kind)
	return start
}

func (b *batch) nest(kind uint16) (start int) { return b.open(kind | unix.NLA_F_NESTED) }

func (b *batch) close(start int) {
	binary.NativeEndian.PutUint16(b.bytes[start:], uint16(len(b.bytes)-start))
	for len(b.bytes)%unix.NLA_ALIGNTO != 0 {
		b.bytes = append(b.bytes, 0)
	}
}

func (b *batch) attribute(kind uint16, value []byte) {
	start := b.open(kind)
	b.bytes = append(b.bytes, value...)
	b.close(start)
}

func (b *batch) text(kind uint16, value string) { b.attribute(kind, append([]byte(value), 0)) }

func (b *batch) number(kind uint16, value uint32) {
	b.attribute(kind, binary.BigEndian.AppendUint32(nil, value))
}

// deleteTable removes the table. Adding it first keeps the transaction from failing if there is none.
func (b *batch) deleteTable() {
	b.begin(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE)
	b.begin(unix.NFT_MSG_DELTABLE, 0)
}

// wakeTable clears the flags of a table that exists, in case it was left dormant.
func (b *batch) wakeTable() {
	b.begin(unix.NFT_MSG_NEWTABLE, 0)
	b.number(unix.NFTA_TABLE_FLAGS, 0)
}

// deleteRules empties all the table's chains.
func (b *batch) deleteRules() { b.begin(unix.NFT_MSG_DELRULE, 0) }

// deleteEach deletes sets or chains by name.
func (b *batch) deleteEach(operation, nameAttribute uint16, names []string) {
	for _, name := range names {
		b.begin(operation, 0)
		b.text(nameAttribute, name)
	}
}
