"""Operations that many formats have and the IR lacks, built from the IR's ops for any importer."""
