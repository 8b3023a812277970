// Command release packs sluice's binaries into a multi-platform OCI image, with no container engine.
//
// It is a module of its own, so that the daemon does not depend on a registry client.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "release:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("release [flags] BINARY...", flag.ExitOnError)
	image := flags.String("name", "localhost/sluice:dev", "the image's `name` and tag")
	output := flags.String("output", "", "write an OCI archive to this `file`")
	push := flags.Bool("push", false, "push to the registry in -name, with the credentials that docker or podman saved")
	version := flags.String("version", "", "the version to label the image with")
	commit := flags.String("commit", "", "the commit to label the image with")
	created := flags.Int64("created", 0, "the image's date, in `seconds` since 1970")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() == 0 {
		return errors.New("no binary given: name one for each architecture")
	}
	if *output == "" && !*push {
		return errors.New("nothing to do: give -output or -push")
	}
	// Strict, because a name without a registry would mean a public one.
	tag, err := name.NewTag(*image, name.StrictValidation)
	if err != nil {
		return fmt.Errorf("image name %q: want REGISTRY/REPOSITORY:TAG: %w", *image, err)
	}
	if *push && tag.RegistryStr() == "localhost" {
		return fmt.Errorf("push %s: the name holds no registry (set IMAGE=REGISTRY/sluice:TAG)", tag)
	}

	index, err := buildIndex(stamp{*version, *commit, time.Unix(*created, 0).UTC()}, flags.Args())
	if err != nil {
		return err
	}
	if *output != "" {
		if err := writeArchive(*output, tag, index); err != nil {
			return fmt.Errorf("write %s: %w", *output, err)
		}
	}
	if *push {
		err := remote.WriteIndex(tag, index, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain))
		if err != nil {
			return fmt.Errorf("push %s: %w", tag, err)
		}
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	fmt.Printf("%s@%s\n", tag, digest)
	return nil
}
