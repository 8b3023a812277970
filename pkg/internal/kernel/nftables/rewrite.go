package nftables

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// otherSuffix ends the name of each set after every second rewrite, since the old and the new sets exist side by side.
const otherSuffix = "-b"

const modules = "nft_chain_nat, nft_ct, nft_fib_inet, nft_masq, nft_nat, nft_numgen and nft_reject_inet"

// rewrite makes the kernel's table hold the committed contents, whatever it holds now.
func (t *Table) rewrite() error {
	if t.rewriteInPlace() != nil {
		// There is no table, or one that cannot be reused, such as one whose chains have other hooks.
		return t.replace()
	}
	t.inStep, t.tableErr = true, nil
	return nil
}

// rewriteInPlace loses no packet, as replace can. A deleted map is empty from the instant of the commit, even to a
// packet that another CPU is still taking through the old rules. So the first transaction only adds new sets and
// switches the rules to them, and the old sets are deleted once every such packet has passed.
func (t *Table) rewriteInPlace() error {
	oldSets, err := t.socket.names(unix.NFT_MSG_GETSET, unix.NFTA_SET_NAME)
	if err != nil {
		return err
	}
	oldChains, err := t.socket.names(unix.NFT_MSG_GETCHAIN, unix.NFTA_CHAIN_NAME)
	if err != nil {
		return err
	}
	if len(oldSets) == 0 {
		return unix.ENOENT
	}
	suffix := otherSuffix
	if strings.HasSuffix(oldSets[0], otherSuffix) {
		suffix = ""
	}
	b := newTransaction()
	b.wakeTable()
	b.deleteRules()
	t.contents.write(b, suffix)
	if err := t.apply(b); err != nil {
		return err
	}

	awaitPacketsInFlight()
	for _, wanted := range t.contents.chains() {
		oldChains = slices.DeleteFunc(oldChains, func(name string) bool { return name == wanted.name })
	}
	b = newTransaction()
	b.deleteEach(unix.NFT_MSG_DELSET, unix.NFTA_SET_NAME, oldSets)
	b.deleteEach(unix.NFT_MSG_DELCHAIN, unix.NFTA_CHAIN_NAME, oldChains)
	return t.apply(b)
}

// awaitPacketsInFlight waits for an RCU grace period. A kernel with nohz_full refuses, and there the time between the
// two transactions has to do.
func awaitPacketsInFlight() {
	const membarrierGlobal = 1
	_, _, _ = unix.Syscall(unix.SYS_MEMBARRIER, membarrierGlobal, 0, 0)
}

// replace deletes any table and writes the committed contents, in one transaction.
func (t *Table) replace() error {
	b := newTransaction()
	b.deleteTable()
	b.begin(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE)
	t.contents.write(b, "")
	err := t.apply(b)
	t.inStep = err == nil
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.EOPNOTSUPP):
		t.tableErr = fmt.Errorf("write nftables table inet %s: %w (the kernel needs the modules %s)",
			tableName, err, modules)
	case err != nil:
		t.tableErr = fmt.Errorf("write nftables table inet %s: %w", tableName, err)
	default:
		t.tableErr = nil
	}
	return t.tableErr
}
